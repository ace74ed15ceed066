"""Runs a command with a time limit, and leaves none of its processes behind."""

import signal
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

GRACE_SECONDS = 15
_TAG_VARIABLE = "RLCORE_CHECK_GPU_PART"


def run_with_limit(command: Sequence[str], folder: Path, environment: Mapping[str, str], seconds: float) -> int | None:
    """Returns the exit status, or None if the time ran out.

    Ray's processes start sessions of their own and can outlive their parents, so neither a process group nor the
    process tree holds them all. They are found by a variable that they inherit, whose value is unique to this call.
    """
    tag = uuid.uuid4().hex
    process = subprocess.Popen(
        command,
        cwd=folder,
        env={**environment, _TAG_VARIABLE: tag},
        stdin=subprocess.DEVNULL,
        preexec_fn=_restore_interrupts,
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        # An interrupt comes first, so that pytest prints its failures so far, and a script writes its metrics.
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return None
    finally:
        _kill_tagged(tag)
        process.kill()
        process.wait()


def _restore_interrupts() -> None:
    """A shell's background job ignores SIGINT, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _kill_tagged(tag: str) -> None:
    doomed = set()
    for process in psutil.process_iter(["environ"]):
        environment = process.info["environ"] or {}
        if environment.get(_TAG_VARIABLE) == tag:
            doomed.add(process)
            with suppress(psutil.NoSuchProcess):  # setting a process's title can overwrite its environment
                doomed.update(process.children(recursive=True))
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(doomed, timeout=3)  # the next part needs their GPU memory
