"""Calls a user's reward function as verl's managers do."""

import inspect
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Self

from rlcore.errors import UserError, suggest
from rlcore.rewards.arguments import Arguments, SignatureMismatch
from rlcore.rewards.built_in.final_answer import grading
from rlcore.rewards.event_loop import RewardLoop
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Response
from rlcore.user_code import load_module


class CustomReward:
    """A user's reward function, with the calling convention of its reward manager."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        file: str | None,
        columns: Collection[str],
        manager: str = "naive",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Raises UserError if the function cannot be called as a reward on data that has these `columns`."""
        self._function = function
        self._manager = manager
        self.file = file
        try:
            self.arguments = Arguments(function, name, manager, options or {}, columns)
        except SignatureMismatch as mismatch:
            raise UserError(f"{name} in {file} cannot be called as a reward: {mismatch}") from None

    @classmethod
    def load(cls, custom: CustomRewardSettings, settings: RewardSettings, columns: Collection[str]) -> Self:
        """Imports the user's reward file, and wraps the function that the settings name."""
        module = load_module(str(custom.path), "reward file", "custom_reward_function.path")
        functions = {key: value for key, value in vars(module).items() if callable(value)}
        file = module.__file__ or custom.path
        manager = settings.reward_manager.name
        if custom.name not in functions:
            raise UserError(
                f"{file} has no function {custom.name}.{suggest(custom.name, functions)} "
                "Correct custom_reward_function.name."
            )
        options = (settings.reward_kwargs if manager == "batch" else {}) | custom.reward_kwargs
        return cls(functions[custom.name], custom.name, file, columns, manager=manager, options=options)

    @property
    def takes_lists(self) -> bool:
        return self._manager == "batch"

    async def call(self, responses: Sequence[Response], loop: RewardLoop) -> list[Any]:
        """Calls the function once, and returns its result for each response. Only `takes_lists` allows several."""
        positional, keywords = self.arguments.build(responses)
        with grading(*responses):
            result = await loop.call_outside_loop(partial(self._function, *positional, **keywords))
            while inspect.isawaitable(result):  # an `async` decorator may hand on a coroutine without awaiting it
                result = await result
        if not self.takes_lists:
            return [result[0] if self._manager == "prime" and isinstance(result, list | tuple) else result]
        if isinstance(result, dict | str) or not hasattr(result, "__len__") or len(result) != len(responses):
            expected = f"the batch manager needs a list of {len(responses)} results"
            raise TypeError(f"{expected}, and got {reprlib.repr(result)}")
        return list(result)
