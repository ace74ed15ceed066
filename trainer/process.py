"""Prepares the process for a job. A command owns its process, and a call from Python leaves it as it was."""

import atexit
import faulthandler
import gc
import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

from rlcore.errors import RunFailed, RunStopped, UserError
from rlcore.secrets.redaction import printable
from trainer.observability.console import Console
from trainer.signals import Signals
from workers.cluster.ray_defaults import driver_variables

Result = TypeVar("Result")
# Takes the console, a context in which Ray is connected, and the signals. It imports torch only when it is called.
Job = Callable[[Console, AbstractContextManager[object], Signals], Result]


def as_command(job: Job[Result]) -> Result:
    """A signal ends the process, with that signal's usual exit status."""
    os.environ.update(driver_variables())
    console = Console()
    signals = Signals()

    @contextmanager
    def ray_and_signal_handlers() -> Iterator[None]:
        from workers.cluster.connection import connect

        gc.freeze()  # otherwise each full collection walks all the imported objects, and stalls a step
        atexit.register(gc.unfreeze)  # Triton reports what is still frozen at the exit as leaked
        with connect():
            # Ray has just set a handler that prints a native stack trace, and may abort in the middle of the clean-up.
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            with signals.handled():
                yield

    with console.capturing(), _one_torch_thread():
        return job(console, ray_and_signal_handlers(), signals)


def as_call(job: Job[Result]) -> Result:
    """A signal lets the job save its work, and is then passed on to the caller's own handler."""
    console = Console()
    signals = Signals()
    is_main_thread = threading.current_thread() is threading.main_thread()

    @contextmanager
    def ray_and_signal_handlers() -> Iterator[None]:
        from workers.cluster.connection import connect

        with connect(), signals.installed() if is_main_thread else nullcontext():
            yield

    try:
        with ExitStack() as stack:
            stack.callback(console.log.release)
            stack.enter_context(_restoring_interpreter(is_main_thread))
            stack.enter_context(console.capturing())
            stack.enter_context(_one_torch_thread())
            stack.enter_context(_restoring_libraries())
            return job(console, ray_and_signal_handlers(), signals)
    except (UserError, RunStopped, RunFailed) as error:
        error.args = (printable(str(error)),)  # as a command prints it
        raise
    finally:
        if signals.received not in (None, signal.SIGINT):  # that one is on its way as a KeyboardInterrupt
            signal.raise_signal(signals.received)


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """The driver's tensors are small, and idle threads would spin on the workers' cores."""
    import torch  # imported late, since torch, transformers and Ray take seconds to import

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _restoring_interpreter(is_main_thread: bool) -> Iterator[None]:
    """Undoes what importing and starting Ray and torch do to the process."""
    environment = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()} if is_main_thread else {}
    exception_hook = sys.excepthook
    had_fault_handler = faulthandler.is_enabled()
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)
        sys.excepthook = exception_hook
        if not had_fault_handler:
            faulthandler.disable()


@contextmanager
def _restoring_libraries() -> Iterator[None]:
    """Restores the random generators, which each step seeds, and forgets what the job's plugins have registered."""
    import numpy as np
    import torch

    from rlcore.algorithms.advantages import ESTIMATORS
    from rlcore.algorithms.policy_losses import POLICY_LOSSES
    from rlcore.rewards.registered import REWARDS

    registries: list[dict[str, Any]] = [ESTIMATORS, POLICY_LOSSES, REWARDS]
    earlier_names = [set(registry) for registry in registries]
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=list(gpus)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for registry, names in zip(registries, earlier_names, strict=True):
            for name in registry.keys() - names:
                del registry[name]
