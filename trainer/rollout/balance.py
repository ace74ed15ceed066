"""How long each side of a pipelined run waits for the other, and which split would waste less."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence

from rlcore.types import Metrics

logger = logging.getLogger(__name__)

_STEPS = 10
_MOSTLY, _WORTH_SAYING = 0.5, 1.1


class Balance:
    """Validation and saving are left out, as they are from a step's time."""

    def __init__(
        self,
        busy_seconds: Callable[[], float],
        split: int,
        splits: Sequence[int],
        workers: int,
    ) -> None:
        """`split` is how many of the `workers` generate, and `splits` are the numbers that could."""
        self._busy_seconds, self._split, self._splits, self._workers = busy_seconds, split, splits, workers
        self._has_said = False
        self._recent = deque[tuple[float, float, float]](
            maxlen=_STEPS
        )  # a step's time, and what each side wasted of it
        self._start = self._busy_before = self._waited = self._dropped_share = 0.0

    def begin_step(self) -> None:
        self._start, self._busy_before = time.monotonic(), self._busy_seconds()

    def begin_training(self, dropped_share: float) -> None:
        self._waited, self._dropped_share = time.monotonic() - self._start, dropped_share

    def end_step(self) -> Metrics:
        seconds = time.monotonic() - self._start
        engines_idle = min(max(seconds - self._busy_seconds() + self._busy_before, 0), seconds)
        self._recent.append((seconds, self._waited, engines_idle + (seconds - engines_idle) * self._dropped_share))
        if len(self._recent) == _STEPS and not self._has_said:
            total, trainer, engines = map(sum, zip(*self._recent, strict=True))
            if text := advice(trainer / total, engines / total, self._split, self._splits, self._workers):
                self._has_said = True
                logger.info(text)
        return {
            "pipeline/trainer_idle_share": self._waited / seconds,
            "pipeline/rollout_idle_share": engines_idle / seconds,
        }


def advice(trainer_idle: float, engines_idle: float, split: int, splits: Sequence[int], workers: int) -> str | None:
    """It takes each side's work to divide evenly among its devices."""
    if max(trainer_idle, engines_idle) <= _MOSTLY:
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
    if (gain := step_time(split) / step_time(best)) >= _WORTH_SAYING:
        return f"{text} With pipeline.rollout_gpus={best} and not {split}, a step may be {gain:.1f} times as fast."
    return (
        f"{text} No other split of {workers} workers would be better. With actor_rollout_ref.hybrid_engine=true and "
        "pipeline.partial_rollouts=true, each would do both jobs."
    )
