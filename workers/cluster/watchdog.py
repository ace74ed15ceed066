"""Tells a call that hangs from one that is slow, and says where each worker is."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from rlcore.errors import WorkersLost
from workers.cluster.host import Status

_TIMES_THE_USUAL = 10
_FIRST_CALL_FACTOR = 6  # it may compile, and there is nothing to compare it with
_ANSWER_SECONDS = 3


class Watchdog:
    """Goes by silence: the time since any worker last returned something, or gave a heartbeat.

    A call's limit is the timeout, or ten times the longest silence that such a call has outlasted. A quarter
    of the way there, the workers are reported.
    """

    def __init__(self, hosts: Sequence[Any], timeout_seconds: float, report: Callable[[str], None]) -> None:
        self._hosts, self._timeout, self._report = hosts, timeout_seconds, report
        self._usual: dict[str, float] = {}
        self._last_sign, self._reported = time.monotonic(), False

    def begin(self) -> None:
        self._last_sign, self._reported = time.monotonic(), False

    def progress(self, name: str) -> None:
        self._usual[name] = max(self._usual.get(name, 0), time.monotonic() - self._last_sign)
        self.begin()

    def check(self, name: str, least_seconds: float = 0) -> None:
        """While waiting for the call `name`, whose limit is at least `least_seconds`."""
        usual = self._usual.get(name)
        limit = self._timeout * _FIRST_CALL_FACTOR if usual is None else max(self._timeout, _TIMES_THE_USUAL * usual)
        overdue = max(limit, least_seconds)
        notable = (overdue if math.isfinite(overdue) else limit) / 4
        if (silence := time.monotonic() - self._last_sign) < (overdue if self._reported else notable):
            return
        statuses = self.statuses()
        if (quiet := min((s.seconds_since_beat for s in statuses if s), default=math.inf)) < silence:
            self._last_sign, self._reported = time.monotonic() - quiet, False
            return
        text = f"{name} has made no progress for {silence:.0f} s"
        text += f", where the longest so far was {usual:.1f} s." if usual is not None else "."
        if self._reported:
            raise WorkersLost(f"{text}\n{_describe(statuses, stacks=False)}")
        self._reported = True
        ending = f" At {overdue:.0f} s the workers count as dead." if math.isfinite(overdue) else ""
        self._report(f"{text}{ending}\n{_describe(statuses, stacks=True)}")

    def statuses(self) -> list[Status | None]:
        """None for a worker that does not answer."""
        asked = [host.status.remote() for host in self._hosts]
        answered, _ = ray.wait(asked, num_returns=len(asked), timeout=_ANSWER_SECONDS)

        def status(reference: Any) -> Status | None:
            try:
                return ray.get(reference) if reference in answered else None
            except RayError:
                return None

        return [status(reference) for reference in asked]


def _describe(statuses: Sequence[Status | None], stacks: bool) -> str:
    lines = []
    for rank, status in enumerate(statuses):
        if status is None:
            lines.append(f"Worker {rank} does not answer: it is starting, stopped or out of reach.")
            continue
        phase = f"is in {', '.join(status.calls)}" if status.calls else "is idle"
        lines.append(f"Worker {rank} (process {status.process} on {status.address}) {phase}.")
        lines += [status.stack.rstrip()] if stacks and status.calls else []
    return "\n".join(lines)
