"""What runs in one reward process."""

import asyncio
import importlib
import io
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from pathlib import Path

from rlcore.errors import UserError
from rlcore.rewards.scorer import Scorer
from rlcore.user_code import describe
from rlcore.user_code.hooks import register
from rlcore.user_code.provided import providing
from workers.reward.deadlines import CURRENT_DEADLINE, Deadline, DeadlineLoop
from workers.reward.messages import (
    Graded,
    GradeRequest,
    Loaded,
    LoadFailed,
    Ready,
    RewardSpec,
    ThreadStatus,
    TimedOut,
    encode,
    receive,
)

_CHECK_SECONDS = 0.1
_MOST_TIMEOUTS_A_BATCH = 30  # or a `batch` call that hangs on a large step would hold the run for a day


def main(socket_descriptor: int, status_descriptor: int) -> None:
    """Loads the reward and grades until the process is killed."""
    _die_with_driver()
    _set_up_output()
    # A forked child that ran this process's event loop would take the driver's requests.
    os.register_at_fork(after_in_child=lambda: asyncio.set_event_loop(asyncio.new_event_loop()))
    driver = socket.socket(fileno=socket_descriptor)
    driver.setblocking(True)
    driver.set_inheritable(False)
    status = ThreadStatus(status_descriptor)
    os.close(status_descriptor)
    spec: RewardSpec = receive(driver)
    sys.path[:] = spec.import_path
    register(os.getcwd())  # `python -m` puts it first on the path, where a math_verify.py would hide the package
    for module in spec.preload:
        importlib.import_module(module)
    with ExitStack() as stack:
        try:
            if spec.pickled_functions:
                stack.enter_context(providing({str(spec.custom.path): _unpickle(spec.pickled_functions)}))
            server = _Server(spec, driver, status)
        except UserError as error:
            driver.sendall(encode(LoadFailed(str(error))))
            return
        _cap_memory(spec.settings.memory_limit_mb)
        server.run()


def _unpickle(functions: bytes) -> object:
    try:
        return pickle.loads(functions)
    except BaseException as error:  # it imports the modules that the functions use
        raise UserError(
            f"The reward does not load in a process of its own: {describe(error)}\n"
            "Define it in the calling code, or in a module that can be imported."
        ) from error


class _Server:
    """Takes another call whenever it has nothing to compute.

    So a plain function gets one call at a time, and an `async` one gets as many as the driver allows.
    """

    def __init__(self, spec: RewardSpec, driver: socket.socket, status: ThreadStatus) -> None:
        self._driver = driver
        self._timeout_seconds = spec.settings.timeout_seconds
        self._calls: dict[int, tuple[Deadline, asyncio.Task[None]]] = {}
        self._should_ask = False  # not yet, though the reward file may run the loop as it loads
        self._loop = DeadlineLoop(status, self._timeout_seconds, on_idle=self._ask_for_call)
        # With asyncio's few default threads, calls of `asyncio.to_thread` would spend their deadlines in its queue.
        self._loop.set_default_executor(ThreadPoolExecutor(max(spec.settings.max_concurrency, 32)))
        self._scorer = Scorer(
            spec.custom, spec.process_settings, spec.plugins, spec.columns, loop=self._loop, retry=True
        )

    def run(self) -> None:
        self._loop.run(self._serve())

    async def _serve(self) -> None:
        self._send(Loaded(self._scorer.needs))
        self._loop.add_reader(self._driver, self._start_call)
        self._should_ask = True
        while True:
            await asyncio.sleep(_CHECK_SECONDS)  # each turn also shows the driver that the thread is not stuck
            for deadline, task in list(self._calls.values()):
                if deadline.expires_at < self._loop.idle_time():
                    self._answer(TimedOut(deadline.call))
                    task.cancel()

    def _ask_for_call(self) -> None:
        if self._should_ask:
            self._should_ask = False
            self._send(Ready())

    def _start_call(self) -> None:
        try:
            request: GradeRequest = receive(self._driver)
        except BaseException:  # the next message could not be found, so the driver has to replace this process
            os._exit(1)
        self._should_ask = True
        timeouts = min(len(request.responses), _MOST_TIMEOUTS_A_BATCH)
        deadline = self._loop.new_deadline(request.call, self._timeout_seconds * timeouts)
        context = copy_context()
        context.run(CURRENT_DEADLINE.set, deadline)
        self._calls[request.call] = deadline, self._loop.create_task(self._grade(request), context=context)

    async def _grade(self, request: GradeRequest) -> None:
        grades = await self._scorer.grade_async(request.responses)
        if request.call in self._calls:
            self._answer(Graded(request.call, grades))

    def _answer(self, message: Graded | TimedOut) -> None:
        deadline, _ = self._calls.pop(message.call)
        deadline.is_over = True
        if not self._calls:
            signal.alarm(0)  # one that the reward left set would go off in a later call
        self._send(message)

    def _send(self, message: object) -> None:
        self._driver.sendall(encode(message))


def _die_with_driver() -> None:
    """Ends this process, and any that it started, once the driver is gone or has dropped it.

    The watcher is a process because a grader stuck in C code never lets another thread run. It reads a pipe
    whose other end only the driver holds, and which this process got as its standard input.
    """
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"])
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)


def _set_up_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        # With line buffering, a process that is killed has lost nothing.
        stream.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")


def _cap_memory(limit_mb: int) -> None:
    if sys.platform == "linux":  # elsewhere this limit does not count mapped memory
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit = data_pages * resource.getpagesize() + limit_mb * 2**20
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (limit if hard < 0 else min(limit, hard), hard))
