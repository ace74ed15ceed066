"""Writes docs/settings.md from the schema."""

import json
from itertools import groupby
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from rlcore.settings.parse import schema_fields
from rlcore.settings.verl_keys import NO_EFFECT, NOT_SUPPORTED, OTHER_SPELLINGS

_INTRODUCTION = """\
# Settings

<!-- Generated from rlcore/settings/ by `make docs`. -->

Give a setting as `key=value` after `python -m trainer.main`, or in a YAML file that starts from
`ppo_trainer`, as `config/quickstart.yaml` does, and is found with `--config-dir DIR --config-name NAME`.
`key=`, `+key=` and `++key=` mean the same, and `${other.key}` is replaced. `null` means the default,
except for `trainer.rollout_data_dir`. Quote a name that looks like a number: `"key='1.10'"`.
Any other key is refused, with the nearest match. Paths are relative to where the command is run,
and may start with `~`.
"""


def reference() -> str:
    lines = [_INTRODUCTION]
    by_section = sorted(schema_fields(), key=lambda item: _section(item[0]))
    for section, fields in groupby(by_section, lambda item: _section(item[0])):
        lines += [f"## `{section}`", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [_row(key.removeprefix(f"{section}."), field) for key, field in fields]
        lines.append("")
    lines += ["## Other spellings", "", "| Key | Means |", "|---|---|"]
    lines += [f"| `{old}` | `{new}` |" for old, new in OTHER_SPELLINGS.items()]
    lines += ["", "## Accepted, with no effect", "", "The plan lists those that a launch gives.", ""]
    lines += ["| Key | Reason |", "|---|---|", *(f"| `{key}` | {reason} |" for key, reason in NO_EFFECT.items())]
    lines += ["", "## Refused unless off", "", "| Key | Off | Reason |", "|---|---|---|"]
    lines += [f"| `{key}` | `{_spell(off)}` | {reason} |" for key, (off, reason) in NOT_SUPPORTED.items()]
    return "\n".join(lines) + "\n"


def _section(key: str) -> str:
    parts = key.split(".")
    return ".".join(parts[: min(len(parts) - 1, 2)])


def _row(key: str, field: FieldInfo) -> str:
    default = "unset" if field.default in (None, []) else f"`{_spell(field.default)}`"
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listing = ", ".join(f"`{_spell(choice)}`" for choice in choices)
    values = f" Values: {listing}." if len(choices) > 1 else " No other value is supported." if choices else ""
    return f"| `{key}` | {default} | {field.description}{values} |"


def _spell(value: object) -> str:
    return json.dumps(value).replace('"', "")


if __name__ == "__main__":
    print(reference(), end="")
