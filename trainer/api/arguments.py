"""Turns the arguments of a Python call into settings, and into the objects that those settings name."""

import glob
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlcore.errors import UserError
from rlcore.rewards.custom import name_functions
from rlcore.settings.compose import literal
from rlcore.settings.dialects import Dialect
from rlcore.settings.keys import canonical_key, dotted_values, nest_keys
from rlcore.settings.verl_keys import ROLLOUT
from rlcore.user_code.provided import SCHEME

Location = str | os.PathLike[str]
Rewards = Location | Callable[..., Any] | Sequence[Callable[..., Any]]
Tools = Location | Callable[..., Any] | Sequence[str | Callable[..., Any]]


class CallArguments:
    """Collects the settings of one call. An argument that is None is left out."""

    def __init__(self, settings: Mapping[str, Any] | None, dialect: Dialect) -> None:
        if not isinstance(settings, Mapping | None):
            raise UserError(
                f"settings must be a dict such as {{'trainer.seed': 1}}, and is a {type(settings).__name__}."
            )
        self.values = {
            str(key).lstrip("+"): plain_value(value) for key, value in (settings or {}).items()
        }  # by dotted key
        self.objects: dict[str, Any] = {}  # by location
        self._stated = {canonical_key(key, dialect): key for key in dotted_values(nest_keys(self.values))}

    def set(self, argument: str, key: str, value: Any) -> None:
        if value is None:
            return
        if key in self._stated:
            raise UserError(f"The argument {argument} and settings[{self._stated[key]!r}] mean the same. Give one.")
        self.values[key] = literal(plain_value(value))

    def locate_data(self, name: str, data: Any) -> list[str] | None:
        """Returns the paths or hub names in `data`, or else a location that stands for the object itself."""
        if data is None:
            return None
        names = [data] if _is_location(data) else data
        if isinstance(names, list | tuple) and names and all(map(_is_location, names)):
            if text := next(filter(_is_sentence, names), None):
                raise UserError(
                    f"There is no data at {text!r:.200}. If that is a prompt, give each as a row: [{{'prompt': ...}}]."
                )
            return list(map(os.fspath, names))
        return [self._provide(name, data)]

    def set_rewards(self, reward: Rewards | None, weights: Sequence[float] | None) -> None:
        if reward is None or _is_location(reward):
            if weights is not None:
                raise UserError("reward_weights goes with a list of reward functions. For a file, set reward.weights.")
            self.set("reward", "custom_reward_function.path", reward)
            return
        given: Any = reward if isinstance(reward, list | tuple) else [reward]
        if not given or not all(map(callable, given)):
            raise UserError(f"reward must be a function, a list of functions or a file, and is {reward!r:.200}.")
        functions = name_functions(given)
        self.set("reward", "custom_reward_function.path", self._provide("reward", functions))
        self.set("reward", "custom_reward_function.name", list(functions))
        if weights is not None:
            if len(weights) != len(functions):
                raise UserError(f"reward_weights has {len(weights)} numbers, for {len(functions)} reward functions.")
            # A lone function in verl's form is the part `accuracy`, which for any other stands for the sum.
            names = list(functions) if len(functions) > 1 else ["accuracy"]
            for name, weight in zip(names, weights, strict=True):
                self.set("reward_weights", f"reward.weights.{name}", weight)

    def set_agents(self, tools: Tools | None, environment: Any, agent: Any) -> None:
        multi_turn = f"{ROLLOUT}.multi_turn"
        if _is_location(tools):
            self.set("tools", f"{multi_turn}.function_tool_path", tools)
        elif tools:
            listed: Any = tools if isinstance(tools, list | tuple) else [tools]
            self.set("tools", f"{multi_turn}.builtin_tools", [tool for tool in listed if isinstance(tool, str)] or None)
            if functions := {f"tool_{n}": tool for n, tool in enumerate(listed) if not isinstance(tool, str)}:
                self.set("tools", f"{multi_turn}.function_tool_path", self._provide("tools", functions))
        self._set_code("environment", environment, f"{multi_turn}.environment_path", f"{multi_turn}.environment_name")
        self._set_code("agent", agent, f"{ROLLOUT}.agent.path", f"{ROLLOUT}.agent.name")

    def _set_code(self, argument: str, code: Any, path_key: str, name_key: str) -> None:
        if code is None or _is_location(code):
            self.set(argument, path_key, code)
        else:
            self.set(argument, path_key, self._provide(argument, {argument: code}))
            self.set(argument, name_key, argument)

    def _provide(self, name: str, value: Any) -> str:
        self.objects[SCHEME + name] = value
        return SCHEME + name


def _is_location(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_sentence(name: Location) -> bool:
    """Whether `name` has several words, and is neither a path nor a glob that finds one."""
    if not isinstance(name, str) or len(name.split()) < 2:
        return False
    path = os.path.expanduser(name)
    return not (os.path.exists(path) or any(glob.iglob(path, recursive=True)))


def plain_value(value: Any) -> Any:
    """Converts paths, tuples and numpy's numbers to the types that a YAML file would give."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {name: plain_value(entry) for name, entry in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(plain_value, value))
    return value.tolist() if type(value).__module__ == "numpy" else value
