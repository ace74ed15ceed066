"""One attempt at an episode, under its deadline."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from rlcore.rewards.environment_copy import Attributes
from rlcore.tools.agent_loops import LoopResult
from rlcore.types import Grade, Task
from trainer.agents.policy import Policy
from trainer.endpoint.interface import Message

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class EpisodeTimeout(Exception):
    """An episode has passed its deadline."""


@dataclass
class Attempt:
    """An agent reads the first four fields and fills in the next ones. What it has filled in outlasts a crash."""

    task: Task
    prompt: list[Message]  # this attempt's own copy, with any system prompt
    policy: Policy
    copies_environment: bool = False  # because the reward function reads it
    environment: Attributes | None = None
    grade: Grade | None = None  # if the agent gives its own
    environment_reward: float | None = None
    reward_info: dict[str, Any] = field(default_factory=dict)
    tool_failures: Counter[str] = field(default_factory=Counter)  # by `ToolResult.error`
    loop_result: LoopResult | None = None  # a verl agent loop says itself which tokens are trained
    seconds: float = 0.0
    _turns: set[asyncio.Task[Any]] = field(default_factory=set)
    _is_over: bool = False

    async def run(self, agent: Callable[["Attempt"], Coroutine[Any, Any, None]], timeout_seconds: float) -> None:
        """Raises what `agent` raises, or `EpisodeTimeout`. Time spent waiting for an engine does not count."""
        started = time.monotonic()
        work = asyncio.create_task(agent(self))
        try:
            while not work.done():
                seconds_left = timeout_seconds - (time.monotonic() - started - self.policy.seconds_waited)
                if seconds_left <= 0:
                    raise EpisodeTimeout
                # At least a moment, or an episode that is nearly late would spin while it waits for an engine.
                await asyncio.wait([work], timeout=max(seconds_left, 0.05))
            if work.cancelled():
                raise RuntimeError("the agent raised CancelledError")
            work.result()
        finally:
            self.seconds = time.monotonic() - started
            self._is_over = True
            for task in (work, *self._turns):
                task.cancel()

    def from_any_loop(
        self, take_turn: Callable[Arguments, Coroutine[Any, Any, Result]]
    ) -> Callable[Arguments, Awaitable[Result]]:
        """Wraps a method of the policy for the user's code, which runs on other event loops.

        A turn that is still under way when the attempt ends is cancelled, and no later one starts.
        """
        own_loop = asyncio.get_running_loop()

        async def on_own_loop(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            if self._is_over:
                raise RuntimeError("This client's episode has ended.")
            task = asyncio.current_task()
            assert task
            self._turns.add(task)
            try:
                return await take_turn(*arguments, **keywords)
            finally:
                self._turns.discard(task)

        async def wrapped(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(on_own_loop(*arguments, **keywords), own_loop)
            )

        return wrapped
