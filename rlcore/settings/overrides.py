"""Sets Hydra up to take every override of a command line, so that the schema alone judges keys."""

from collections.abc import Iterable
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from rlcore.errors import UserError, first_line
from rlcore.settings.parse import defaults, schema_fields, takes_any_key

RECIPES = Path(__file__).resolve().parents[2] / "config"


def register_schema() -> None:
    """Every recipe starts from the schema's defaults."""
    ConfigStore.instance().store("schema", defaults())


def overridden_keys(overrides: Iterable[str]) -> list[str]:
    return [text.lstrip("+").partition("=")[0] for text in overrides]


def force_overrides(overrides: list[str]) -> list[str]:
    """`key=`, `+key=` and `++key=` come to mean the same. Hydra's own keys and deletions stay as they are."""
    parser, settings, forced = OverridesParser.create(), schema_fields(), []
    for text in overrides:
        try:
            (override,) = parser.parse_overrides([text])
        except HydraException as error:
            try:
                (override,) = parser.parse_overrides([_quoted(text)])
            except HydraException:
                raise UserError(
                    f"Cannot read the argument {text!r}: {first_line(error)}\n"
                    "Write key=value or key=[a,b], with no spaces around '='."
                ) from error
        owner, _, index = override.key_or_group.rpartition(".")
        # Under a list, Hydra would fail with a bare ValueError.
        if owner in settings and not takes_any_key(owner) and not index.isdigit():
            raise UserError(f"{override.key_or_group} is not a setting. Did you mean {owner}?")
        line = str(override.input_line)
        forced.append(line if override.is_delete() or override.is_hydra_override() else "++" + line.lstrip("+"))
    return forced


def _quoted(text: str) -> str:
    """Hydra's grammar wants quotes round much that is ordinary in a path, such as `~`, `=` and `é`."""
    key, _, value = text.partition("=")
    if not value or value[0] in "{'\"" or (value[0] == "[") != (value[-1] == "]"):
        return text
    items = value[1:-1].split(",") if value[0] == "[" else [value]
    quoted = ",".join(QuotedString(item.strip(" '\""), Quote.single).with_quotes() for item in items)
    return f"{key}=[{quoted}]" if value[0] == "[" else f"{key}={quoted}"
