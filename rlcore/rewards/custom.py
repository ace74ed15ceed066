"""Calls a user's reward function as verl's managers do."""

import asyncio
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from rlcore.errors import UserError, suggest
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Response
from rlcore.user_code import load_module

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


class CustomReward:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        file: str | None,
        manager: str = "naive",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Raises UserError if the function cannot be called as a reward."""
        self._function, self.file, self._manager, self._options = function, file, manager, dict(options or {})
        self._event_loop = asyncio.Runner()  # one for the life of the process, so a reward file can keep its clients
        self._names = self._fit_signature(name)
        if "math_verify" in sys.modules:
            importlib.import_module("rlcore.rewards.maths")  # which repairs the parser for the file too

    @classmethod
    def load(cls, custom: CustomRewardSettings, settings: RewardSettings) -> Self:
        """Runs the user's file."""
        module = load_module(str(custom.path), "reward file", "custom_reward_function.path")
        functions = {key: value for key, value in vars(module).items() if callable(value)}
        file, manager = module.__file__ or custom.path, settings.reward_manager.name
        if custom.name not in functions:
            raise UserError(
                f"{file} has no function {custom.name}.{suggest(custom.name, functions)} "
                "Correct custom_reward_function.name."
            )
        options = (settings.reward_kwargs if manager == "batch" else {}) | custom.reward_kwargs
        return cls(functions[custom.name], custom.name, file, manager, options)

    def __call__(self, responses: Sequence[Response]) -> list[Any]:
        """What the function returned for each."""
        rows = [(r.data_source, r.text, r.ground_truth, r.extra_info) for r in responses]
        if self._manager != "batch":
            return [self._call(row) for row in rows]
        results = self._call([list(column) for column in zip(*rows, strict=True)])
        if isinstance(results, dict | str) or not hasattr(results, "__len__") or len(results) != len(rows):
            raise TypeError(f"the batch manager needs a list of {len(rows)} results, and got {str(results)[:100]}")
        return list(results)

    def _call(self, values: Sequence[Any]) -> Any:
        positional, keywords = self._arguments(self._names, values)
        result = self._function(*positional, **keywords)
        result = self._event_loop.run(result) if inspect.iscoroutine(result) else result
        return result[0] if self._manager == "prime" and isinstance(result, list | tuple) else result

    def _arguments(self, names: Sequence[str], values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        if self._manager == "prime":
            return values[: len(names)], self._options
        return (), dict(zip(names, values, strict=False)) | self._options

    def _fit_signature(self, name: str) -> list[str]:
        """The arguments to give. Early verl gave no `extra_info`, so a function may lack it."""
        names = [argument + "s" * (self._manager == "batch") for argument in _ARGUMENTS]
        signature, faults = inspect.signature(self._function), []
        for given in (names, names[:-1]):
            positional, keywords = self._arguments(given, given)
            try:
                signature.bind(*positional, **keywords)
                return given
            except TypeError as error:
                faults.append(error)
        remedy = f"Define it as {name}({', '.join([*names, *self._options])})."
        if self._manager != "batch" and "solution_strs" in signature.parameters:
            remedy = "It takes lists, so set reward.reward_manager.name=batch."
        raise UserError(f"{name} in {self.file} cannot be called as a reward: {faults[0]}.\n{remedy}")
