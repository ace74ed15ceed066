"""Distinguishes a call that hangs from one that is slow, and reports what each worker is doing."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError

from rlcore.coded_warning import CodedWarning
from rlcore.errors import WorkersLost
from workers.cluster.host import Status

logger = logging.getLogger(__name__)

_LONGEST_SILENCE_FACTOR = 10
_FIRST_CALL_FACTOR = 6  # A first call may compile, and there is no earlier call to compare it with.
_ANSWER_SECONDS = 3


class Watchdog:
    """Measures silence: the time since any worker last returned something or sent a heartbeat.

    A call may be silent for the timeout, or for ten times the longest silence in an earlier call of that method if
    that is more. The first call of each method may take six times the timeout. After a quarter of the limit, the
    watchdog reports what each worker is doing.
    """

    def __init__(self, hosts: Sequence[Any], timeout_seconds: float) -> None:
        self._hosts = hosts
        self._timeout = timeout_seconds
        self._longest_silence: dict[str, float] = {}  # by method name
        self.begin()

    def begin(self) -> None:
        self._last_activity = time.monotonic()
        self._reported = False

    def progress(self, name: str) -> None:
        silence = time.monotonic() - self._last_activity
        self._longest_silence[name] = max(self._longest_silence.get(name, 0), silence)
        self.begin()

    def check(self, name: str, least_seconds: float = 0) -> None:
        """Reports, and later raises `WorkersLost`, if the call `name` is silent. It gets at least `least_seconds`."""
        longest_silence = self._longest_silence.get(name)
        if longest_silence is None:
            usual_limit = self._timeout * _FIRST_CALL_FACTOR
        else:
            usual_limit = max(self._timeout, _LONGEST_SILENCE_FACTOR * longest_silence)
        limit = max(usual_limit, least_seconds)
        report_after = (limit if math.isfinite(limit) else usual_limit) / 4
        silence = time.monotonic() - self._last_activity
        if silence < (limit if self._reported else report_after):
            return

        statuses = self.statuses()
        since_heartbeat = min((status.seconds_since_beat for status in statuses if status), default=math.inf)
        if since_heartbeat < silence:
            self._last_activity = time.monotonic() - since_heartbeat
            self._reported = False
            return

        text = f"{name} has made no progress for {silence:.0f} s"
        text += "." if longest_silence is None else f", where the longest so far was {longest_silence:.1f} s."
        if self._reported:
            raise WorkersLost(f"{text}\n{_describe(statuses, stacks=False)}")
        self._reported = True
        if math.isfinite(limit):
            text += f" At {limit:.0f} s the workers count as dead."
        logger.warning(CodedWarning("slow_call", f"{text}\n{_describe(statuses, stacks=True)}"))

    def statuses(self) -> list[Status | None]:
        """Asks every worker for its status. The entry is None for a worker that does not answer."""
        asked = [host.status.remote() for host in self._hosts]
        answered, _ = ray.wait(asked, num_returns=len(asked), timeout=_ANSWER_SECONDS)

        def status(reference: Any) -> Status | None:
            try:
                return ray.get(reference) if reference in answered else None
            except RayError:
                return None

        return [status(reference) for reference in asked]


class StreamWatchdog:
    """Watches all of a group's open streams as one call, which lasts for as long as any of them is open.

    So an item of any stream counts as progress, since requests may queue behind each other, and a new stream does
    not. Time with no open stream is not silence. The group's other calls have a `Watchdog` of their own.
    """

    def __init__(self, hosts: Sequence[Any], timeout_seconds: float) -> None:
        self._watchdog = Watchdog(hosts, timeout_seconds)
        self._name = ""  # of the stream that began the call
        self._open = Counter[float]()  # the streams, by the silence that each allows at least
        self._loss: WorkersLost | None = None

    @contextmanager
    def watching(self, name: str, least_seconds: float) -> Iterator[None]:
        if not self._open:
            self._name = name
            self._watchdog.begin()
        self._open[least_seconds] += 1
        try:
            yield
        finally:
            self._open[least_seconds] -= 1
            if not self._open[least_seconds]:
                del self._open[least_seconds]

    def progress(self) -> None:
        self._watchdog.progress(self._name)

    def check(self, is_due: bool) -> None:
        """As `Watchdog.check`. While no item `is_due`, the silence does not count."""
        if self._loss:  # every stream fails, and only the first waits for the workers' statuses
            raise WorkersLost(str(self._loss))
        if not is_due:
            self._watchdog.begin()
            return
        try:
            self._watchdog.check(self._name, max(self._open))
        except WorkersLost as loss:
            self._loss = loss
            raise


def _describe(statuses: Sequence[Status | None], stacks: bool) -> str:
    lines = []
    for rank, status in enumerate(statuses):
        if status is None:
            lines.append(f"Worker {rank} does not answer: it is starting, stopped or unreachable.")
            continue
        phase = f"is in {', '.join(status.calls)}" if status.calls else "is idle"
        lines.append(f"Worker {rank} (process {status.process} on {status.address}) {phase}.")
        if stacks and status.calls:
            lines.append(status.stack.rstrip())
    return "\n".join(lines)
