"""Writes docs/settings.md from the schema and the tables of verl's other keys."""

import json
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from rlcore.settings import limits
from rlcore.settings.keys import schema_fields
from rlcore.settings.verl_keys import NO_EFFECT, NOT_SUPPORTED, OTHER_SPELLINGS

_INTRODUCTION = """\
# Settings

<!-- Generated from rlcore/settings/ by `make docs`. -->

Give a setting as `key=value` after `python -m trainer.main`, or in a YAML file that starts from
`ppo_trainer`, as `config/quickstart.yaml` does, and is found with `--config-dir DIR --config-name NAME`.
`key=`, `+key=` and `++key=` mean the same, and `${other.key}` is replaced. `null` means the default,
except for `trainer.rollout_data_dir` and `data.image_key`. Quote a name that looks like a number: `"key='1.10'"`.
Paths are relative to where the command is run, and may start with `~`.

Each key of verl 0.2 to 0.9 is supported, is [another spelling](#other-spellings), has
[no effect](#accepted-with-no-effect) or is [refused](#refused). Any other key is refused with the nearest match.
A setting that the launch does not use, such as the critic's without `gae`, may hold any value, even `???`.
The plan lists it as having no effect. [Secrets](secrets.md) among the values are never stored or shown.
"""

_LIMITS = f"""\
## Limits

A launch over a limit is refused before anything starts. A setting's own limit is in its row above.

| What | At most |
|---|---|
| Prompts x samples per prompt: in a step, being generated, queued, or in a validation | {limits.MOST_SAMPLES:,} |
| Steps, also where `trainer.total_epochs` gives them | {limits.MOST_STEPS:,} |
| Any other integer | 2^63 - 1 |
| Levels of nested sections, lists and dicts | {limits.MOST_NESTING} |
| Values in all settings together | {limits.MOST_VALUES:,} |
| Characters of one argument | {limits.LONGEST_ARGUMENT:,} |
| Characters of its key | {limits.LONGEST_KEY:,} |
| Jobs of one `--multirun` | {limits.MOST_JOBS:,} |

A number must be finite, except in keyword arguments for your own code.
"""


def reference() -> str:
    lines = [_INTRODUCTION]
    by_section = sorted(schema_fields().items(), key=lambda item: _section(item[0]))
    for section, fields in groupby(by_section, lambda item: _section(item[0])):
        lines += [f"## `{section}`", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [_row(key, section, field) for key, field in fields]
        lines.append("")

    lines.append(_LIMITS)
    lines += [
        "## Other spellings",
        "",
        "These are aliases of keys or sections. If a launch gives both names, the later one wins.",
        "",
    ]
    lines += ["| Key | Means |", "|---|---|", *(f"| `{old}` | `{new}` |" for old, new in OTHER_SPELLINGS.items())]

    lines += ["", "## Refused", "", "These would change the result. `null` is always accepted.", ""]
    lines += ["| Keys | Also accepted | Reason |", "|---|---|---|"]
    for refusal in dict.fromkeys(NOT_SUPPORTED.values()):
        keys = _list(key for key, its in NOT_SUPPORTED.items() if its == refusal)
        lines.append(f"| {keys} | {', '.join(f'`{_spell(value)}`' for value in refusal.accepted)} | {refusal.reason} |")

    lines += ["", "## Accepted, with no effect", "", "The plan lists those that a launch sets, and any `_target_`."]
    lines += ["", "| Reason | Keys |", "|---|---|"]
    for reason in dict.fromkeys(NO_EFFECT.values()):
        lines.append(f"| {reason} | {_list(key for key, its in NO_EFFECT.items() if its == reason)} |")
    return "\n".join(lines) + "\n"


def _section(key: str) -> str:
    parts = key.split(".")
    return ".".join(parts[: min(len(parts) - 1, 2 if parts[0] == "actor_rollout_ref" else 1)])


def _list(keys: Iterable[str]) -> str:
    """Formats keys for a table cell, naming each section once, as in `section.{a, b}`."""
    names = defaultdict(list)
    for key in keys:
        section, _, name = key.removesuffix(".*").rpartition(".")
        if key.endswith(".*"):
            name += ".*"
        names[f"{section}." if section else ""].append(name)
    return "<br>".join(
        f"`{section}{its[0]}`" if len(its) == 1 else f"`{section}{{{', '.join(its)}}}`"
        for section, its in names.items()
    )


def _row(key: str, section: str, field: FieldInfo) -> str:
    default = "unset" if field.default in (None, [], {}) else f"`{_spell(field.default)}`"
    kinds = [field.annotation, *get_args(field.annotation)]
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    listing = ", ".join(f"`{_spell(choice)}`" for choice in choices)
    if len(choices) > 1:
        values = f" Values: {listing}."
    elif choices:
        values = " No other value is supported."
    else:
        values = ""
    limit = f" At most {limits.LIMITS[key]:,}." if key in limits.LIMITS else ""
    name = key.removeprefix(f"{section}.")
    description = " ".join(str(field.description).split())  # a table cell is one line
    return f"| `{name}` | {default} | {description}{values}{limit} |"


def _spell(value: object) -> str:
    return json.dumps(value).replace('"', "")


if __name__ == "__main__":
    print(reference(), end="")
