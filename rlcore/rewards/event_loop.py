"""The event loop on which rewards are called, whether they are plain functions or `async` ones."""

import asyncio
import contextvars
import selectors
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


class RewardLoop(asyncio.SelectorEventLoop):
    """An event loop that can pause to call a plain function on its own thread.

    A reward has to stay on the main thread, where `signal.alarm` works. A plain one may also call `asyncio.run`, which
    a running loop forbids. One loop serves a process for its whole life, so that a reward file can keep its clients.
    """

    def __init__(self, selector: selectors.BaseSelector | None = None) -> None:
        super().__init__(selector)
        self._plain_calls: deque[tuple[contextvars.Context, Callable[[], Any], Future[Any]]] = deque()
        self._is_in_plain_call = False

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Like `run_until_complete`, and also serves `call_outside_loop`."""
        task = self.create_task(work)
        task.add_done_callback(lambda _: self._pause())
        while not task.done():
            if self._plain_calls:
                self._make_plain_call()
            if self._plain_calls:
                self.stop()  # the loop gets a single turn before the next call
            self.run_forever()
        return task.result()

    async def call_outside_loop(self, function: Callable[[], Result]) -> Result:
        outcome = Future[Result]()
        finished = asyncio.Event()
        outcome.add_done_callback(lambda _: finished.set())
        self._plain_calls.append((contextvars.copy_context(), function, outcome))
        self._pause()
        await finished.wait()
        return outcome.result()

    async def back_off(self, seconds: float) -> None:
        """Waits between two attempts of a call."""
        await asyncio.sleep(seconds)

    async def without_deadline(self, work: Awaitable[Result]) -> Result:
        """Awaits work that has time limits of its own. A subclass may stop the call's deadline meanwhile."""
        return await work

    def execute(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Calls `function`. A subclass may measure how long it holds the thread."""
        return function(*arguments)

    def close(self) -> None:
        if not self._is_in_plain_call:  # a plain function may take the current loop to be its own
            super().close()

    def _pause(self) -> None:
        if not self._is_in_plain_call:  # a plain function may itself be running this loop, with `run_until_complete`
            self.stop()

    def _make_plain_call(self) -> None:
        context, function, outcome = self._plain_calls.popleft()
        asyncio.set_event_loop(self)  # `asyncio.run` in an earlier call has unset it
        self._is_in_plain_call = True
        try:
            outcome.set_result(context.run(self.execute, function))
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            self._is_in_plain_call = False
