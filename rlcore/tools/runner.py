"""Runs a user's functions away from the caller's event loop, each where it cannot hold up the others.

| The function | Runs on |
|---|---|
| A plain function, or an `async def` with no `await` | A thread of its own |
| An `async def` that is known or has been seen to block | An event loop of its own |
| Any other, and any that shares a semaphore or an asynchronous client between calls | The one shared event loop |
"""

import asyncio
import inspect
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import CodeType, FunctionType
from typing import Any, Self, TypeVar

from rlcore.coded_warning import CodedWarning
from rlcore.tools import blocking
from rlcore.tools.threads import Call, FunctionThread, LoopThread, Step, as_running_loop

logger = logging.getLogger(__name__)
Item = TypeVar("Item")

_TICK_SECONDS = 0.025
# A step blocks if its thread sleeps through this many of the watchdog's ticks, or computes through the second number.
# Ticks are counted, and not seconds, so that a pause of the whole process is blamed on no one.
_ASLEEP_TICKS = 6
_BUSY_TICKS = 200
# An abandoned call that holds its thread for this long is interrupted, and then again at this interval.
_GRACE_SECONDS = 0.5
_WATCHED_SECONDS = 30
_MOST_IDLE_THREADS = 256  # kept for later calls. Busy threads have no limit, so hung ones keep no call waiting
_WRONG_LOOP_MESSAGES = ("different event loop", "different loop", "Event loop is closed", "inside a task")


class UserCodeRunner:
    """Calls tools, environments and agents for a run. It is a context manager, and serves callers on any loop."""

    def __enter__(self) -> Self:
        self._shared = LoopThread(self._in_free_thread)
        self._waiting: deque[Call] = deque()  # for the shared loop. Until they start, they can still go elsewhere
        self._idle_threads: deque[FunctionThread] = deque()
        self._blocks: dict[tuple[CodeType, ...], bool] = {}
        self._warned: set[tuple[CodeType, ...]] = set()
        self._abandoned: dict[Call, float] = {}  # with the time at which the caller gave up
        self._running: set[Call] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="user-code-watchdog", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        for call in list(self._running):
            self._abandon(call)
            call.finish(error=RuntimeError("The run has ended."))
        self._closed.set()
        self._shared.close()
        while thread := _pop(self._idle_threads):
            thread.close()

    async def call(
        self, function: Callable[..., Any], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> Any:
        """The result of a plain or `async` function. Raises its exception, or TimeoutError after `timeout` seconds.

        SystemExit and the like become `UserCodeExit`. After a timeout or a cancellation, `async` code is cancelled,
        and code that still holds its thread half a second later is interrupted.
        """
        async with asyncio.timeout(timeout):
            return await self._call(partial(function, *args, **kwargs), self._in_free_thread)

    @contextmanager
    def one_thread(self) -> Iterator[Callable[[Callable[[], Any]], Coroutine[Any, Any, Any]]]:
        """Gives a function like `call` whose plain functions take turns on one thread, as an SQLite connection needs.

        A call that is abandoned keeps its thread, and the later ones get a new one.
        """
        thread = FunctionThread()
        turn = asyncio.Lock()

        async def in_that_thread(function: Callable[[], Any]) -> Any:
            nonlocal thread
            async with turn:
                try:
                    return await self._wait(Call(function), thread.submit)
                except asyncio.CancelledError:
                    thread.close()
                    thread = FunctionThread()
                    raise

        try:
            yield partial(self._call, in_thread=in_that_thread)
        finally:
            thread.close()

    def as_shared_loop(self) -> AbstractContextManager[None]:
        """Within it, the asynchronous objects that this thread creates belong to the shared loop."""
        return as_running_loop(self._shared.loop)

    async def _call(self, function: Callable[[], Any], in_thread: Callable[..., Any]) -> Any:
        plain, _ = blocking.plain_function(function)
        if not (isinstance(plain, FunctionType) and inspect.iscoroutinefunction(plain)):
            result = await in_thread(function)
            if not inspect.isawaitable(result):
                return result
            return await self._wait(Call(lambda: result), self._place)  # a plain wrapper around an `async` function
        if not blocking.awaits(plain):
            return await in_thread(partial(self._run_without_loop, function))
        call = Call(function, origin=function)
        try:
            return await self._wait(call, self._place)
        except RuntimeError as error:
            if self._blocks[_key(function)] and any(text in str(error) for text in _WRONG_LOOP_MESSAGES):
                self._keep_on_shared_loop(function)
            raise

    def _run_without_loop(self, function: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        with self.as_shared_loop():
            try:
                function().send(None)
            except StopIteration as end:
                return end.value

    async def _in_free_thread(self, function: Callable[[], Any]) -> Any:
        thread = _pop(self._idle_threads) or FunctionThread()
        call = Call(function)
        try:
            return await self._wait(call, thread.submit)
        finally:
            if call.is_abandoned or self._closed.is_set() or len(self._idle_threads) >= _MOST_IDLE_THREADS:
                thread.close()
            else:
                self._idle_threads.append(thread)

    async def _wait(self, call: Call, start: Callable[[Call], None]) -> Any:
        if self._closed.is_set():
            raise RuntimeError("The run has ended.")
        self._running.add(call)
        try:
            start(call)
            return await call.result()
        except asyncio.CancelledError:
            self._abandon(call)
            raise
        finally:
            self._running.discard(call)

    def _abandon(self, call: Call) -> None:
        call.abandon()
        self._abandoned[call] = time.monotonic()

    def _place(self, call: Call) -> None:
        if call.origin is not None and self._needs_own_loop(call.origin):
            thread = LoopThread(self._in_free_thread)
            call.outcome.add_done_callback(lambda _: thread.close())
            thread.soon(thread.start_call, call)
            return
        self._waiting.append(call)
        shared = self._shared
        shared.soon(self._start_next, shared)

    def _needs_own_loop(self, function: Callable[..., Any]) -> bool:
        key = _key(function)
        if key not in self._blocks:
            plain, owner = blocking.plain_function(function)
            blocks = blocking.calls_blocking_code(plain, owner)
            self._blocks[key] = blocks and not blocking.shares_async_objects(plain, owner)
        return self._blocks[key]

    def _start_next(self, shared: LoopThread) -> None:
        """Starts one waiting call for each turn of the loop, so that one that blocks is seen before the rest start."""
        if shared is not self._shared or shared.is_starting_a_call:
            return
        call = _pop(self._waiting)
        if call is not None:
            shared.start_call(call)
            shared.is_starting_a_call = True
            shared.loop.call_soon(self._after_first_step, shared)

    def _after_first_step(self, shared: LoopThread) -> None:
        shared.is_starting_a_call = False
        self._start_next(shared)

    def _place_waiting_calls_again(self) -> None:
        for _ in range(len(self._waiting)):
            call = _pop(self._waiting)
            if call is None:
                return
            try:
                self._place(call)
            except (OSError, RuntimeError) as error:  # the process may have no more files or threads
                call.finish(error=error)

    def _keep_on_shared_loop(self, function: Callable[..., Any]) -> None:
        self._blocks[_key(function)] = False
        if _key(function) not in self._warned:
            self._warned.add(_key(function))
            text = (
                f"{blocking.plain_function(function)[0].__qualname__} blocks its event loop, and so holds up other "
                "episodes. It cannot have a loop of its own, since its calls share a semaphore or an asynchronous "
                "client. Move the blocking call into `await asyncio.to_thread(...)`."
            )
            logger.warning(CodedWarning("blocking_async_code", text))

    def _watch(self) -> None:
        """Moves functions that block off the shared loop, and interrupts abandoned calls."""
        stall = _Stall(None, cpu_seconds=0)
        next_interrupt = 0.0
        while not self._closed.is_set() or self._abandoned:
            time.sleep(_TICK_SECONDS)
            stall = stall.after_tick(self._shared)
            if stall.step is not None and stall.blocks and not self._closed.is_set():
                self._on_blocked_loop(stall)
            if time.monotonic() >= next_interrupt:
                next_interrupt = time.monotonic() + _GRACE_SECONDS
                self._interrupt_abandoned_calls()

    def _on_blocked_loop(self, stall: "_Stall") -> None:
        assert stall.step is not None
        call = stall.step.call
        if call is None:
            return
        if call.origin is not None and not stall.is_reported:
            stall.is_reported = True
            if _key(call.origin) in self._warned or blocking.shares_async_objects(
                *blocking.plain_function(call.origin)
            ):
                self._keep_on_shared_loop(call.origin)
            else:
                self._blocks[_key(call.origin)] = True
                self._place_waiting_calls_again()
        if call.is_abandoned or call.outcome.done():
            stall.abandoned_ticks += 1
        if stall.abandoned_ticks * _TICK_SECONDS > 3 * _GRACE_SECONDS:  # so interrupting it has not helped
            self._replace_shared_loop(stall.step)

    def _replace_shared_loop(self, step: Step) -> None:
        text = "blocking code hangs in an `async` function. Calls that had started on its loop will time out."
        logger.warning(CodedWarning("blocking_async_code", text))
        self._shared.interrupt(step)
        self._shared.close_when_idle()
        self._shared = LoopThread(self._in_free_thread)
        self._place_waiting_calls_again()

    def _interrupt_abandoned_calls(self) -> None:
        now = time.monotonic()
        for call, abandoned_at in self._abandoned.copy().items():
            step = call.thread.step if call.thread else None
            holds_thread = step is not None and step.call is call
            if now - abandoned_at > _WATCHED_SECONDS or (call.outcome.done() and not holds_thread):
                del self._abandoned[call]
            elif call.thread and step and holds_thread and now - max(step.started_at, abandoned_at) > _GRACE_SECONDS:
                call.thread.interrupt(step)


class _Stall:
    """For how many of the watchdog's ticks one step has held the shared loop."""

    def __init__(self, step: Step | None, cpu_seconds: float) -> None:
        self.step = step
        self.is_reported = False
        self.abandoned_ticks = 0
        self._cpu_seconds = cpu_seconds
        self._ticks = 0
        self._asleep_ticks = 0

    @property
    def blocks(self) -> bool:
        return self._asleep_ticks >= _ASLEEP_TICKS or self._ticks >= _BUSY_TICKS

    def after_tick(self, thread: LoopThread) -> "_Stall":
        step = thread.step
        cpu_seconds = thread.cpu_seconds()
        if step is None or step is not self.step:
            return _Stall(step, cpu_seconds)
        self._ticks += 1
        if not self.blocks:
            self._asleep_ticks = self._asleep_ticks + 1 if cpu_seconds == self._cpu_seconds else 0
        self._cpu_seconds = cpu_seconds
        return self


def _key(function: Callable[..., Any]) -> tuple[CodeType, ...]:
    """What identifies a function across instances. Functions under one decorator share its code, but not their own."""
    plain, _ = blocking.plain_function(function)
    return plain.__code__, getattr(inspect.unwrap(plain), "__code__", plain.__code__)


def _pop(items: deque[Item]) -> Item | None:
    try:
        return items.popleft()
    except IndexError:
        return None
