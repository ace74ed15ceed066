"""Environments in TRL's form: a class with `reset`, perhaps `get_reward`, and other public methods that are tools."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rlcore.errors import UserError, suggest
from rlcore.tools.signatures import Schema, function_schema, required_parameters
from rlcore.user_code import describe, load_module

_KEY = "actor_rollout_ref.rollout.multi_turn.environment"


@dataclass(frozen=True)
class Environment:
    name: str  # of its class
    factory: Callable[[], Any]
    schemas: list[Schema]
    required_columns: list[str]  # the parameters of `reset` that have no default
    gives_reward: bool


# By the value of a row's `environment` column. The one key is None if all rows have the same environment.
Environments = dict[str | None, Environment]


def find_environment(location: str, name: str | None) -> Any:
    """The class, the function that makes an instance, or the dict of them, that a file has under `name`."""
    module = load_module(location, "environment file", f"{_KEY}_path")
    if name is not None:
        if not hasattr(module, name):
            raise UserError(f"{location} has no {name}. Correct {_KEY}_name.{suggest(name, vars(module))}")
        return getattr(module, name)
    classes = {value for value in vars(module).values() if inspect.isclass(value) and hasattr(value, "reset")}
    own = {found for found in classes if found.__module__ == module.__name__}
    usable = [found for found in own or classes if not found.__name__.startswith("_")]
    if not usable:
        raise UserError(f"{location} has no class with a reset method. Add one, or correct {_KEY}_path.")
    if len(usable) > 1:
        names = ", ".join(sorted(found.__name__ for found in usable))
        raise UserError(f"{location} has several environments: {names}. Set {_KEY}_name to one, or to a dict of them.")
    return usable[0]


def describe_environments(given: Any) -> Environments:
    if not isinstance(given, Mapping):
        return {None: _describe(given)}
    if not given:
        raise UserError(f"The dict of environments is empty. Add one, or unset {_KEY}_path.")
    return {str(key): _describe(factory) for key, factory in given.items()}


def _describe(factory: Any) -> Environment:
    if not callable(factory):
        raise UserError(f"An environment must be a class, or a function that makes an instance, and not {factory!r}.")
    label = getattr(factory, "__name__", repr(factory))
    try:
        inspect.signature(factory).bind()
        kind: Any = factory if inspect.isclass(factory) else type(factory())
    except (Exception, SystemExit) as error:
        raise UserError(f"The environment {label} cannot be made with no arguments: {describe(error)}") from error
    if not callable(getattr(kind, "reset", None)):
        raise UserError(f"The environment {kind.__name__} has no reset method. Add `def reset(self, **row)`.")
    methods = dict(inspect.getmembers(kind, inspect.isfunction))
    tools = [name for name in methods if not name.startswith("_") and name not in ("reset", "get_reward")]
    return Environment(
        name=kind.__name__,
        factory=factory,
        schemas=[function_schema(methods[name], name, is_method=_takes_instance(kind, name)) for name in tools],
        required_columns=required_parameters(kind.reset)[int(_takes_instance(kind, "reset")) :],
        gives_reward=callable(getattr(kind, "get_reward", None)),
    )


def _takes_instance(kind: type, method: str) -> bool:
    return not isinstance(inspect.getattr_static(kind, method), staticmethod | classmethod)
