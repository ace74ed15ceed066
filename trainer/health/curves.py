"""The history of each metric in a run, as the detectors and the report read it."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from rlcore.types import History, Metrics

HELD_OUT = "held-out reward"
HELD_OUT_ERROR = "held-out reward's standard error"
CHANGED = "training/conditions_changed"  # marks a step whose metrics are not comparable with earlier ones
SCORE = "training reward"
HELD_OUT_LOSS = "val/loss"
HELD_OUT_KL = "val/distillation_kl"
LENGTH = "response_length/mean"
TRUNCATED = "response_length/clip_ratio"
REPEATING = "health/repetition_share"
TIED = "health/tied_share"
TOOL_USE = "tools/use_share"
INVALID_CALL_LOOPS = "tools/invalid_loop_share"
FAILURE_SHARE = "reward/error_share"
HELD_OUT_FAILURE_SHARE = "held-out share of failed grades"
MOST_FAILURES = 0.05  # above this share of failed grades, a reward says little about the model
_UNKNOWN = 1e30  # a standard error that makes every difference noise
_MEAN_REWARD = re.compile(r"val-core/(.+)/reward/mean@(\d+)", re.DOTALL)
_PART = re.compile(r"reward/(.+)/mean", re.DOTALL)


def mean_rewards(metrics: Metrics) -> dict[tuple[str, int], float]:
    """Returns a validation's mean rewards, keyed by (data source, samples per prompt)."""
    matches = (_MEAN_REWARD.fullmatch(name) for name in metrics if name.startswith("val-core/"))
    return {(match[1], int(match[2])): metrics[match[0]] for match in matches if match}


def held_out_failure_share(metrics: Metrics) -> float | None:
    """The share of failed grades in the data source that has the most. None if there was no validation."""
    names = (name for name in metrics if name.startswith("val-aux/") and name.endswith("/reward/error_share"))
    return max((metrics[name] for name in names), default=None)


def held_out_reward(metrics: Metrics) -> tuple[float, float] | None:
    """The mean over data sources, and its standard error.

    None if there was no validation, or if too many grades of a source failed for it to be compared with others.
    """
    if (held_out_failure_share(metrics) or 0) > MOST_FAILURES:
        return None
    rewards = mean_rewards(metrics)
    if not rewards or len(rewards) < sum(name.endswith("/reward/errors") for name in metrics):
        return None
    # A source of one prompt has its other metrics, and no standard error.
    errors = (
        metrics.get(
            f"val-aux/{source}/reward/stderr@{n}", math.inf if f"val-aux/{source}/reward/errors" in metrics else 0
        )
        for source, n in rewards
    )
    return fmean(rewards.values()), min(_UNKNOWN, math.hypot(*errors) / len(rewards))


@dataclass
class Curve:
    """One metric's finite values."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    peak: int = 0  # the index of the earliest highest value
    lowest: float = math.inf
    lowest_window_mean: float = math.inf  # the lowest mean over consecutive blocks of four steps

    def add(self, step: int, value: float) -> None:
        if self.values and value > self.values[self.peak]:
            self.peak = len(self.values)
        self.steps.append(step)
        self.values.append(value)
        if value < self.lowest:
            self.lowest = value
        if not len(self.values) % 4:
            self.lowest_window_mean = min(self.lowest_window_mean, sum(self.values[-4:]) / 4)

    @property
    def highest(self) -> float:
        return self.values[self.peak]

    @property
    def first_values(self) -> list[float]:
        """The values of the run's first quarter, at least 2 and at most 10. Later values are compared with these."""
        return self.values[: max(2, min(10, len(self.values) // 4))]


def comparable(history: History) -> History:
    """The steps since the conditions last changed."""
    return history[max((place for place, (_, metrics) in enumerate(history) if CHANGED in metrics), default=0) :]


class Curves:
    def __init__(self, history: Iterable[tuple[int, Metrics]] = ()) -> None:
        self.by_name: dict[str, Curve] = {}
        self.parts: dict[str, Curve] = {}  # the curves of the reward's components
        self.step = 0
        self.latest = Metrics()
        for step, metrics in history:
            self.add(step, metrics)

    def add(self, step: int, metrics: Metrics) -> None:
        self.step = step
        self.latest = dict(metrics)
        if (held_out := held_out_reward(metrics)) and math.isfinite(held_out[0]):
            self.latest[HELD_OUT], self.latest[HELD_OUT_ERROR] = held_out
        if (share := held_out_failure_share(metrics)) is not None:
            self.latest[HELD_OUT_FAILURE_SHARE] = share
        # The groups that a curriculum draws or a filter keeps stay near the middle, however good the model gets.
        scores = ("curriculum/score_mean", "filter_groups/score_mean", "critic/score/mean")
        self.latest[SCORE] = next((metrics[name] for name in scores if name in metrics), math.nan)
        for name, value in self.latest.items():
            if math.isfinite(value):
                (self.by_name.get(name) or self._new_curve(name)).add(step, value)

    def now(self, *names: str) -> Curve | None:
        """Returns the curve of the first of these metrics that has a value at the last step, or None."""
        for name in names:
            curve = self.by_name.get(name)
            if curve and curve.steps[-1] == self.step:
                return curve
        return None

    def _new_curve(self, name: str) -> Curve:
        curve = self.by_name[name] = Curve()
        if part := _PART.fullmatch(name):
            self.parts[part[1]] = curve
        return curve
