"""Checks a launch's keys and values, once, and gives the typed settings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from rlcore.errors import UserError, first_line, suggest
from rlcore.settings.schema import Section, Settings
from rlcore.settings.verl_keys import NO_EFFECT, NOT_SUPPORTED, OTHER_SPELLINGS


@dataclass(frozen=True)
class Launch:
    settings: Settings
    no_effect: dict[str, str]  # keys that were given and do nothing, each with the reason


def schema_fields(section: type[Section] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting, by its dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from schema_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def defaults() -> dict[str, Any]:
    return Settings().model_dump(mode="json")


def parse_launch(given: Mapping[Any, Any], overridden: Sequence[str] = ()) -> Launch:
    """`given` is a tree of keys whose values may hold `${...}`. Every fault in it is named in one error.

    `overridden` has the command line's keys in order. Of a setting's two spellings, the later one counts.
    """
    order = {key: place for place, key in enumerate(overridden)}
    fields = dict(schema_fields())
    known = [*fields, *OTHER_SPELLINGS, *NO_EFFECT, *NOT_SUPPORTED]
    tree = OmegaConf.create(defaults())
    respelled, no_effect, faults = {}, {}, []
    for key, value in _leaves(given):
        if key in OTHER_SPELLINGS:
            if order.get(key, -1) >= order.get(OTHER_SPELLINGS[key], -1):
                respelled[OTHER_SPELLINGS[key]] = value
        elif key in NOT_SUPPORTED:
            off, reason = NOT_SUPPORTED[key]
            if value not in (off, None):
                faults.append(f"{key}={value} is not supported: {reason}. Leave it out, or set it to {off}.")
        elif key in NO_EFFECT:
            no_effect[key] = NO_EFFECT[key]
        elif key in fields:
            if value is not None or key == "trainer.rollout_data_dir":  # elsewhere, null means the default
                OmegaConf.update(tree, key, value, merge=False)
        elif not any(name.startswith(f"{key}.") for name in known):
            faults.append(f"{key} is not a setting.{_nearest(key, known)}")
        elif value is not None:
            faults.append(f"{key} is a section, so it takes keys and not the value {value!r}.")
    for key, value in respelled.items():
        if value is not None:
            OmegaConf.update(tree, key, value, merge=False)

    try:
        settings = Settings.model_validate(OmegaConf.to_container(tree, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        faults.append(f"{error.full_key}: {first_line(error)}")
    except ValidationError as error:
        faults += [
            f"{'.'.join(map(str, fault['loc']))}={fault['input']}: "
            f"{fault['msg'].replace('Input should', 'it must').removeprefix('Value error, ')}."
            for fault in error.errors()
        ]
    if faults:
        raise UserError("\n".join([*faults, "docs/settings.md lists every setting, as does --help."]))
    return Launch(settings, no_effect)


def _leaves(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _nearest(key: str, known: list[str]) -> str:
    """Prefers a key of the same name in another section, such as `actor.optim.lr` for `actor.lr`."""
    namesakes = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    if len(namesakes) == 1:
        return f" Did you mean {namesakes[0]}?"
    return suggest(key, namesakes) or suggest(key, known)
