"""An event loop that keeps a deadline for each call, which runs only while no other call is in its way."""

import asyncio
import math
import os
import selectors
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from rlcore.rewards.event_loop import RewardLoop
from workers.reward.messages import ThreadStatus

Result = TypeVar("Result")

# A call that is woken just before its deadline gets this long, so that its process is not killed for nothing.
_LAST_STEP_SECONDS = 0.25
# Added to the time for which the thread may be held by something that belongs to no call.
_UNKNOWN_HOLDER_SECONDS = 2.0


@dataclass
class Deadline:
    call: int
    seconds: float
    expires_at: float  # on the clock of `DeadlineLoop.idle_time`
    is_over: bool = False  # the call has been answered, though tasks that it started may live on


# Tasks inherit it, so the work of every task that a call starts is charged to that call.
CURRENT_DEADLINE: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


class _Selector(selectors.DefaultSelector):
    def __init__(self, before_waiting: Callable[[], None]) -> None:
        super().__init__()
        self._before_waiting = before_waiting

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None or timeout > 0:
            self._before_waiting()
        return super().select(timeout)


class DeadlineLoop(RewardLoop):
    """Charges a call for the time in which it holds the thread, and for the time in which the thread is idle.

    A call that blocks therefore uses up its own deadline and no other. The loop cannot interrupt such a call, so it
    keeps `status` current, and the driver kills the process.
    """

    def __init__(self, status: ThreadStatus, timeout_seconds: float, on_idle: Callable[[], None]) -> None:
        self._pid = os.getpid()
        self._status = status
        self._on_idle = on_idle
        self._longest_deadline = timeout_seconds
        self._busy_seconds = 0.0
        self._busy_since: float | None = None
        super().__init__(_Selector(self._before_waiting))

    def idle_time(self) -> float:
        """A clock that stands still while a callback or a plain function has the thread."""
        return (self._busy_since or time.monotonic()) - self._busy_seconds

    def new_deadline(self, call: int, seconds: float) -> Deadline:
        self._longest_deadline = max(self._longest_deadline, seconds)
        return Deadline(call, seconds, expires_at=self.idle_time() + seconds)

    async def back_off(self, seconds: float) -> None:
        """The wait is not charged, and the next attempt gets a whole deadline."""
        deadline = CURRENT_DEADLINE.get()
        assert deadline is not None
        deadline.expires_at = self.idle_time() + seconds + deadline.seconds
        await asyncio.sleep(seconds)
        deadline.expires_at = self.idle_time() + deadline.seconds

    async def without_deadline(self, work: Awaitable[Result]) -> Result:
        """What follows the wait gets a whole deadline."""
        deadline = CURRENT_DEADLINE.get()
        assert deadline is not None
        deadline.expires_at = math.inf
        try:
            return await work
        finally:
            deadline.expires_at = self.idle_time() + deadline.seconds

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *arguments: Any, context: Context | None = None
    ) -> asyncio.Handle:
        """Every step of every task is scheduled through this method."""
        return super().call_soon(self._run_callback, callback, *arguments, context=context)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *arguments: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        return super().call_at(when, self._run_callback, callback, *arguments, context=context)

    def execute(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if self._busy_since is not None:  # a plain function is running this loop, and is being charged already
            return function(*arguments)
        deadline = CURRENT_DEADLINE.get()
        self._busy_since = started = time.monotonic()
        if deadline and not deadline.is_over:
            is_stopped = deadline.expires_at == math.inf
            seconds_left = deadline.seconds if is_stopped else deadline.expires_at - self.idle_time()
            seconds_left = max(seconds_left, _LAST_STEP_SECONDS)
            self._status.write(deadline.call, stuck_at=started + seconds_left)
        try:
            return function(*arguments)
        finally:
            if os.getpid() != self._pid:
                _end_forked_child(sys.exception())
            ended = time.monotonic()
            self._status.write(None, stuck_at=ended + self._longest_deadline + _UNKNOWN_HOLDER_SECONDS)
            self._busy_seconds += ended - started
            self._busy_since = None
            if deadline:
                deadline.expires_at -= ended - started

    def _run_callback(self, callback: Callable[..., object], *arguments: Any) -> None:
        # A task that raises one of these passes it to whoever awaits it, and would also end the loop.
        with suppress(SystemExit, KeyboardInterrupt):
            self.execute(callback, *arguments)

    def _before_waiting(self) -> None:
        if self._busy_since is None:
            self._on_idle()


def _end_forked_child(error: BaseException | None) -> NoReturn:
    """A child of `os.fork` has left the reward function. It ends as it would in a script, and grades nothing."""
    code = error.code if isinstance(error, SystemExit) else error
    if code is None:
        os._exit(0)
    os._exit(code if isinstance(code, int) else 1)
