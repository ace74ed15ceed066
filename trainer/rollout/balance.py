"""Measures how long the trainer and the engines of a pipelined run wait for each other, and suggests a better split."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence

from rlcore.types import Metrics

logger = logging.getLogger(__name__)

_STEPS = 10
_HIGH_IDLE_SHARE = 0.5
_SPEEDUP_WORTH_SUGGESTING = 1.1


class Balance:
    """Tracks the idle time of both sides. Like the step time, it leaves out validation and saving."""

    def __init__(
        self,
        busy_seconds: Callable[[], float],
        split: int,
        splits: Sequence[int],
        workers: int,
    ) -> None:
        """`split` is how many of the `workers` generate, and `splits` are the numbers that could."""
        self._busy_seconds = busy_seconds
        self._split = split
        self._splits = splits
        self._workers = workers
        self._has_advised = False
        # For each recent step, in seconds: its length, the trainer's wait, and the time that the engines wasted.
        self._recent: deque[tuple[float, float, float]] = deque(maxlen=_STEPS)
        self._start = 0.0
        self._busy_before = 0.0
        self._waited = 0.0
        self._dropped_share = 0.0

    def begin_step(self) -> None:
        self._start = time.monotonic()
        self._busy_before = self._busy_seconds()

    def begin_training(self, dropped_share: float) -> None:
        self._waited = time.monotonic() - self._start
        self._dropped_share = dropped_share

    def end_step(self) -> Metrics:
        seconds = time.monotonic() - self._start
        engines_idle = min(max(seconds - self._busy_seconds() + self._busy_before, 0), seconds)
        engines_wasted = engines_idle + (seconds - engines_idle) * self._dropped_share
        self._recent.append((seconds, self._waited, engines_wasted))
        if len(self._recent) == _STEPS and not self._has_advised:
            total, trainer, engines = map(sum, zip(*self._recent, strict=True))
            if text := advice(trainer / total, engines / total, self._split, self._splits, self._workers):
                self._has_advised = True
                logger.info(text)
        return {
            "pipeline/trainer_idle_share": self._waited / seconds,
            "pipeline/rollout_idle_share": engines_idle / seconds,
        }


def advice(trainer_idle: float, engines_idle: float, split: int, splits: Sequence[int], workers: int) -> str | None:
    """Suggests a change if either side is idle for most of the time, and otherwise returns None.

    It assumes that each side's work divides evenly among its devices.
    """
    if max(trainer_idle, engines_idle) <= _HIGH_IDLE_SHARE:
        return None
    text = (
        f"Over {_STEPS} steps the trainer waited {trainer_idle:.0%} of the time, and the engines waited or made "
        f"samples that were dropped for {engines_idle:.0%}."
    )
    if trainer_idle + engines_idle > 0.8 and min(trainer_idle, engines_idle) > 0.2:
        return f"{text} They mostly take turns. A higher pipeline.max_lag or max_generating lets them overlap."

    def step_time(generating: int) -> float:
        training = (1 - trainer_idle) * (workers - split) / (workers - generating)
        return max(training, (1 - engines_idle) * split / generating)

    best = min(splits, key=step_time)
    gain = step_time(split) / step_time(best)
    if gain >= _SPEEDUP_WORTH_SUGGESTING:
        return f"{text} With pipeline.rollout_gpus={best} and not {split}, a step may be {gain:.1f} times as fast."
    return (
        f"{text} No other split of {workers} workers would be better. With actor_rollout_ref.hybrid_engine=true and "
        "pipeline.partial_rollouts=true, each would do both jobs."
    )
