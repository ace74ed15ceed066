"""Makes Hydra accept every command-line override, so that only the schema decides which keys are valid."""

import math
import re
from collections.abc import Iterable
from functools import cache
from itertools import accumulate, islice
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, Transformer
from hydra.errors import HydraException

from rlcore.errors import UserError, first_line
from rlcore.secrets.detection import REDACTED
from rlcore.secrets.redaction import redact
from rlcore.settings.keys import defaults, schema_fields, takes_any_key
from rlcore.settings.limits import LONGEST_ARGUMENT, LONGEST_KEY, MOST_JOBS, MOST_NESTING
from rlcore.settings.secrets import redacted_value, remember_secrets_in

RECIPES = Path(__file__).resolve().parents[2] / "config"
# Hydra would read the range 0.5_2 as the number 0.52.
_RANGE = re.compile(r"(\.rollout_[ir]s_threshold=)([\d.]+_[\d.]+)$")
_OVERRIDE = re.compile(r"\+*\w+(\.[\w-]+)+=|~\w+\.[\w.]+(=|$)")


def register_schema() -> None:
    """Registers the schema's defaults with Hydra, as the base of every recipe."""
    ConfigStore.instance().store("schema", defaults())


def overridden_keys(overrides: Iterable[str]) -> list[str]:
    return [text.lstrip("+").partition("=")[0] for text in overrides]


def force_overrides(overrides: list[str]) -> list[str]:
    """Rewrites `key=` and `+key=` as `++key=`, so that all mean the same. Hydra's own keys and deletions stay."""
    settings = schema_fields()
    parsed = [_parse(text) for text in overrides]
    if math.prod(len(_values(override)) for override in parsed) > MOST_JOBS:
        raise UserError(f"The arguments sweep over more than {MOST_JOBS:,} jobs, which is the limit. Sweep over fewer.")
    forced = []
    for override in parsed:
        remember_secrets_in(_values(override), override.key_or_group)
        owner, _, index = override.key_or_group.rpartition(".")
        # Under a list, Hydra would fail with a bare ValueError.
        if owner in settings and not takes_any_key(owner) and not index.isdigit():
            raise UserError(f"{override.key_or_group} is not a setting. Did you mean {owner}?")
        line = _RANGE.sub(r"\1'\2'", str(override.input_line))
        forced.append(line if override.is_delete() or override.is_hydra_override() else "++" + line.lstrip("+"))
    return forced


def override_values(overrides: Iterable[str]) -> dict[str, object]:
    """Reads each `key=value` with Hydra's grammar, for a command that has no recipe and no sweeps."""
    values: dict[str, object] = {}
    for override in map(_parse, overrides):
        if override.is_delete() or override.is_sweep_override():
            raise UserError(
                f"Give {override.key_or_group} one value. Write a list as [a,b], and quote text with commas."
            )
        values[override.key_or_group] = override.value()
    return values


def is_override(argument: str) -> bool:
    """Returns whether an argument is an override and not a path, which can hold `=` too: `day=1/part.parquet`."""
    return bool(_OVERRIDE.match(argument))


def redacted_argument(text: str) -> str:
    """Returns an override in a form that is safe to show. A value with a secret anywhere is redacted entirely."""
    override = _parse(text)
    values = _values(override)
    if redacted_value(override.key_or_group, values) == values:
        return text
    return f"{text.partition('=')[0]}={REDACTED}"


@cache  # Hydra's parser takes seconds over a list of thousands of files
def _parse(text: str) -> Override:
    _check_size(text)
    parser = OverridesParser.create()
    try:
        return parser.parse_overrides([text])[0]
    except (HydraException, ValueError) as error:  # the second for an integer of thousands of digits
        try:
            return parser.parse_overrides([_quoted(text)])[0]
        except HydraException:
            key, equals, value = text.partition("=")
            shown = f"{key}{equals}{redacted_value(key, value)}"
            # The parser's own message quotes pieces of the value.
            cause = f": {first_line(error)[:300]}" if shown == text else "."
            raise UserError(
                f"Cannot read the argument {redact(shown)[:300]!r}{cause}\n"
                "Write key=value or key=[a,b], with no spaces around '='."
            ) from None


def _values(override: Override) -> list[object]:
    """The override's value, or those of its sweep. A sweep over the limit is not listed to its end."""
    if not override.is_sweep_override():
        return [override.value()]
    try:
        return list(islice(override.sweep_iterator(Transformer.encode), MOST_JOBS + 1))
    except (HydraException, ValueError) as error:
        raise UserError(
            f"Cannot sweep over {override.key_or_group}: {first_line(error)}\nWrite key=a,b or key=range(start,stop)."
        ) from None


def _check_size(text: str) -> None:
    """Refuses an argument that is too long or too deeply nested. Hydra's parser would be slow, or overflow."""
    key, _, value = text.partition("=")
    if len(key) > LONGEST_KEY:
        raise UserError(f"An argument's key has {len(key):,} characters, and the limit is {LONGEST_KEY:,}.")
    if len(text) > LONGEST_ARGUMENT:
        raise UserError(
            f"The argument {key} has {len(text):,} characters, and the limit is {LONGEST_ARGUMENT:,}. "
            "Put the value in a YAML file."
        )
    is_plain_text = value.startswith(("'", '"')) and "${" not in value
    steps = [] if is_plain_text else [(character in "[{(") - (character in "]})") for character in value]
    if key.count(".") + max(accumulate(steps), default=0) > MOST_NESTING:
        raise UserError(f"{key[:200]} is nested over {MOST_NESTING} levels deep, which is the limit. Flatten it.")


def _quoted(text: str) -> str:
    """Quotes an override's value. Hydra's grammar needs that for characters common in paths, such as `~` and `=`."""
    key, _, value = text.partition("=")
    if not value or value[0] in "{'\"" or (value[0] == "[") != (value[-1] == "]"):
        return text
    items = value[1:-1].split(",") if value[0] == "[" else [value]
    quoted = ",".join(QuotedString(item.strip(" '\""), Quote.single).with_quotes() for item in items)
    return f"{key}=[{quoted}]" if value[0] == "[" else f"{key}={quoted}"
