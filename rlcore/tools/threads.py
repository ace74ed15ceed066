"""The threads and event loops that run a user's code. All are daemon threads, so none of them can delay an exit."""

import asyncio
import ctypes
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from typing import Any


class Interrupted(BaseException):
    """Raised inside code that keeps running after its caller has given up. `except Exception` does not catch it."""


class UserCodeExit(Exception):
    """The user's code raised something that would end a thread or a task, such as SystemExit. That is the cause."""


class Call:
    """One call of a user's function, which the caller's thread and the thread that runs it share."""

    def __init__(self, function: Callable[[], Any], origin: Any = None) -> None:
        self.function = function
        self.origin = origin  # the user's own function, where `function` only wraps it
        self.context = copy_context()
        self.context.run(_CURRENT_CALL.set, self)
        self.outcome = Future[tuple[Any, BaseException | None]]()
        self.outcome.set_running_or_notify_cancel()
        self.thread: UserThread | None = None
        self.task: asyncio.Task[None] | None = None
        self.is_abandoned = False

    def finish(self, value: Any = None, error: BaseException | None = None) -> None:
        if not self.outcome.done():
            self.outcome.set_result((value, error))

    async def result(self) -> Any:
        """Waits for the call, on any event loop."""
        value, error = await asyncio.wrap_future(self.outcome)
        if error is None:
            return value
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            raise error
        raise UserCodeExit(f"The code raised {error!r}.") from error

    def abandon(self) -> None:
        """Keeps the call from starting, or cancels its task."""
        self.is_abandoned = True
        if self.task is not None:
            with suppress(RuntimeError):  # its loop has closed
                self.task.get_loop().call_soon_threadsafe(self.task.cancel)


# Tasks inherit it, so the work of every task that a call starts is attributed to that call.
_CURRENT_CALL: ContextVar[Call | None] = ContextVar("user_code_call", default=None)


@dataclass(eq=False)
class Step:
    """A stretch in which one call has a thread: a whole plain function, or a coroutine from one await to the next."""

    call: Call | None
    started_at: float


class UserThread(threading.Thread):
    """A thread that says which call it is running, and whose call can be interrupted."""

    def __init__(self) -> None:
        super().__init__(name="user-code", daemon=True)
        self.step: Step | None = None
        self._step_lock = threading.Lock()

    def run_step(self, function: Callable[..., object], *arguments: Any) -> None:
        # A task that raises one of these passes it to whoever awaits it, and would also end its loop.
        with suppress(SystemExit, KeyboardInterrupt, Interrupted):
            self.step = Step(_CURRENT_CALL.get(), time.monotonic())
            try:
                function(*arguments)
            finally:
                with self._step_lock:
                    self.step = None

    def cpu_seconds(self) -> float:
        """The processor time that the thread has used in all, or 0 between steps and where the system does not say."""
        with self._step_lock:  # which keeps the thread from ending
            if self.step is None or self.ident is None or not hasattr(time, "pthread_getcpuclockid"):
                return 0
            return time.clock_gettime(time.pthread_getcpuclockid(self.ident))

    def interrupt(self, step: Step) -> None:
        """Raises `Interrupted` in the thread, if it is still in `step`, as soon as it runs Python code."""
        with self._step_lock:
            if self.step is step and self.ident is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident), ctypes.py_object(Interrupted))


class FunctionThread(UserThread):
    """Calls plain functions, one after another, until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self.start()

    def submit(self, call: Call) -> None:
        call.thread = self
        self._calls.put(call)

    def close(self) -> None:
        self._calls.put(None)

    def run(self) -> None:
        for call in iter(self._calls.get, None):
            call.context.run(self.run_step, self._make, call)

    def _make(self, call: Call) -> None:
        try:
            call.finish(None if call.is_abandoned else call.function())
        except BaseException as error:
            call.finish(error=error)


class LoopThread(UserThread):
    """Runs an event loop until it is closed. `in_thread` stands in for the loop's default executor."""

    def __init__(self, in_thread: Callable[..., Any]) -> None:
        super().__init__()
        self.loop = _SteppedLoop(self, in_thread)
        self.is_starting_a_call = False
        self._closing = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()  # a loop holds only weak references
        self.start()

    def start_call(self, call: Call) -> None:
        """Starts the call as a task. Only this thread may call it."""
        call.thread = self
        call.task = self.loop.create_task(self._make(call), context=call.context)
        self._tasks.add(call.task)
        call.task.add_done_callback(self._tasks.discard)
        call.task.add_done_callback(lambda _: call.finish(error=asyncio.CancelledError()))  # if it never began

    def soon(self, callback: Callable[..., object], *arguments: Any) -> None:
        """Has this thread make the call, unless it has ended."""
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(callback, *arguments, context=Context())

    def close(self) -> None:
        """Cancels the remaining tasks and ends the thread, without waiting for either."""
        self.soon(self._closing.set)

    def close_when_idle(self) -> None:
        """Like `close`, once the calls that have started here have ended."""

        async def close_after_calls() -> None:
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._closing.set()

        asyncio.run_coroutine_threadsafe(close_after_calls(), self.loop)

    def run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            while not self._closing.is_set():
                with suppress(RuntimeError, asyncio.CancelledError):  # the user's code has stopped the loop
                    runner.run(self._closing.wait())

    async def _make(self, call: Call) -> None:
        try:
            call.finish(None if call.is_abandoned else await call.function())
        except BaseException as error:
            call.finish(error=error)


class _SteppedLoop(asyncio.SelectorEventLoop):
    def __init__(self, thread: UserThread, in_thread: Callable[..., Any]) -> None:
        self._user_thread = thread
        self._in_thread = in_thread
        super().__init__()

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *arguments: Any, context: Context | None = None
    ) -> asyncio.Handle:
        """Every step of every task is scheduled through this method, from any thread under `as_running_loop`."""
        is_own_thread = threading.current_thread() is self._user_thread
        schedule = super().call_soon if is_own_thread else self.call_soon_threadsafe
        return schedule(self._user_thread.run_step, callback, *arguments, context=context)

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        """The default executor has few threads, and Python waits for them at exit, so a hung call must not get one."""
        if executor is not None:
            return super().run_in_executor(executor, func, *args)
        return self.create_task(self._in_thread(lambda: func(*args)))


@contextmanager
def as_running_loop(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Makes the asynchronous objects that this thread creates, such as an HTTP session, belong to `loop`."""
    earlier = asyncio._get_running_loop()
    asyncio._set_running_loop(loop)
    try:
        yield
    finally:
        asyncio._set_running_loop(earlier)
