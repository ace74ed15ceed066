"""The dotted keys of settings: which exist, how each is spelled in the schema, and how they nest as a tree."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, get_origin

from pydantic.fields import FieldInfo

from rlcore.errors import suggest
from rlcore.settings.dialects import NO_DIALECT, Dialect
from rlcore.settings.schema import Settings
from rlcore.settings.schema.kinds import Section
from rlcore.settings.verl_keys import NO_EFFECT, NOT_SUPPORTED, OTHER_SPELLINGS

KeyPath = tuple[str, ...]  # a name in a setting such as reward_kwargs may itself hold a dot


@cache
def schema_fields() -> dict[str, FieldInfo]:
    """Every setting, by its dotted key."""

    def under(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
        for name, field in section.model_fields.items():
            if isinstance(field.default, Section):
                yield from under(type(field.default), f"{prefix}{name}.")
            else:
                yield prefix + name, field

    return dict(under(Settings, ""))


def defaults() -> dict[str, Any]:
    tree = Settings().model_dump(mode="json")
    tree["algorithm"]["adv_estimator"] = None  # it depends on whether the launch names a critic
    return tree


def takes_any_key(key: str) -> bool:
    """Returns whether the setting is a free-form dict, such as `reward_kwargs`."""
    return key in schema_fields() and get_origin(schema_fields()[key].annotation) is dict


def is_dict_entry(path: KeyPath) -> bool:
    """Returns whether `path` lies inside a free-form dict setting, such as `reward_kwargs`."""
    return any(takes_any_key(".".join(path[:end])) for end in range(1, len(path)))


def is_section(key: str) -> bool:
    return key in _sections()


@cache
def _known_keys() -> list[str]:
    return [*schema_fields(), *OTHER_SPELLINGS, *NO_EFFECT, *NOT_SUPPORTED]


@cache
def _sections() -> set[str]:
    paths = [key.split(".") for key in _known_keys()]
    return {".".join(path[:end]) for path in paths for end in range(1, len(path))}


def suggest_key(key: str) -> str:
    """Suggests a key for an unknown one.

    A key with the same name in another section is preferred, such as `actor.optim.lr` for `actor.lr`.
    """
    name = key.rpartition(".")[2]
    namesakes = [known for known in schema_fields() if known.rpartition(".")[2] == name]
    if len(namesakes) == 1:
        return f" Did you mean {namesakes[0]}?"
    if f"actor_rollout_ref.{key}" in namesakes:  # the docs often leave that section out
        return f" Did you mean actor_rollout_ref.{key}?"
    # A long shared section would make any two of its keys look alike.
    keys = [known.removesuffix(".*") for known in _known_keys()]
    alike = [known for known in keys if suggest(name, [known.rpartition(".")[2]], likeness=0.8)]
    fork = " If it is from a fork of verl, leave it out."
    return suggest(key, namesakes) or suggest(key, alike) + fork


def canonical_key(key: str, dialect: Dialect = NO_DIALECT) -> str:
    """The schema's own name for a dotted key."""
    return ".".join(canonical_path(respell(tuple(key.split(".")), dialect.spellings)))


def canonical_path(path: KeyPath) -> KeyPath:
    """Replaces any alias in `path` by the schema's own name."""
    respelled = respell(path, OTHER_SPELLINGS)
    return path if respelled == path else canonical_path(respelled)


def respell(path: KeyPath, spellings: Mapping[str, str]) -> KeyPath:
    """Replaces the longest start of `path` that `spellings` has, once."""
    for end in range(len(path), 0, -1):
        if spelling := spellings.get(".".join(path[:end])):
            return (*spelling.split("."), *path[end:])
    return path


def nest_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Builds a tree from values by dotted key. A value may itself be a section, with dotted keys of its own."""
    leaves: dict[KeyPath, Any] = {}
    for key, value in values.items():
        path = tuple(str(key).split("."))
        if isinstance(value, Mapping) and value and not takes_any_key(str(key)) and not is_dict_entry(path):
            leaves |= leaves_of(nest_keys({f"{key}.{name}": entry for name, entry in value.items()}))
        else:
            leaves |= leaves_of({path[-1]: value}, path[:-1])
    return nest_paths(leaves)


def dotted_values(tree: Mapping[Any, Any]) -> dict[str, Any]:
    return {".".join(path): value for path, value in leaves_of(tree)}


def leaves_of(tree: Mapping[Any, Any], above: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for name, value in tree.items():
        path = (*above, str(name))
        if not isinstance(value, Mapping):
            yield path, value
        elif value:
            yield from leaves_of(value, path)
        else:
            yield path, {} if is_dict_entry(path) else None


def nest_paths(leaves: Mapping[KeyPath, Any]) -> dict[str, Any]:
    """Builds a nested dict from values by path. A later value replaces any earlier one that conflicts with it."""
    tree: dict[str, Any] = {}
    for (*sections, name), value in leaves.items():
        node = tree
        for section in sections:
            if not isinstance(node.get(section), dict):
                node[section] = {}
            node = node[section]
        node[name] = value
    return tree
