"""Measures how stale a step's samples are, and how many were dropped before they could be trained on."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rlcore.coded_warning import CodedWarning
from rlcore.types import Group, Metrics

logger = logging.getLogger(__name__)

_FEWEST_GROUPS = 32
_NOTABLE_RATIO = 1.1
_STANDARD_ERRORS = 3


@dataclass
class _Lengths:
    """Running statistics of response lengths. A group's mean is one observation, since groups are dropped as units."""

    count: int = 0
    total: float = 0
    squares: float = 0

    def add(self, lengths: list[int]) -> None:
        mean = sum(lengths) / len(lengths)
        self.count += 1
        self.total += mean
        self.squares += mean**2

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def variance_of_mean(self) -> float:
        return max(self.squares / self.count - self.mean**2, 0) / (self.count - 1)


class StalenessTracker:
    def __init__(self) -> None:
        self._has_warned = False
        self._trained = _Lengths()
        self._dropped = _Lengths()
        self._lost = self._lost_tokens = 0  # since the last step

    def drop(self, group: Group) -> None:
        if lengths := _lengths(group):
            self._dropped.add(lengths)
            self._lost += len(lengths)
            self._lost_tokens += sum(lengths)

    def measure(self, step: int, trained: Iterable[Group]) -> Metrics:
        versions = list[int]()
        for group in trained:
            self._trained.add(_lengths(group))
            versions += [version for episode in group if not episode.greedy for version in episode.sampled_versions]
        self._warn_of_length_bias()
        metrics: Metrics = {"pipeline/dropped_samples": self._lost}
        if self._lost:
            metrics["pipeline/dropped_length_mean"] = self._lost_tokens / self._lost
        self._lost = self._lost_tokens = 0
        if versions:
            lags = step - 1 - np.array(versions)
            metrics |= {"pipeline/lag_max": int(lags.max()), "pipeline/lag_mean": float(lags.mean())}
        return metrics

    def _warn_of_length_bias(self) -> None:
        trained = self._trained
        dropped = self._dropped
        if self._has_warned or min(trained.count, dropped.count) < _FEWEST_GROUPS:
            return
        error = math.sqrt(trained.variance_of_mean + dropped.variance_of_mean)
        if dropped.mean > max(_NOTABLE_RATIO * trained.mean, trained.mean + _STANDARD_ERRORS * error):
            self._has_warned = True
            logger.warning(
                CodedWarning(
                    "long_answers_dropped",
                    f"long answers are dropped more often than short ones: the {dropped.count:,} dropped groups "
                    f"average {dropped.mean:,.0f} tokens an answer, and the trained ones {trained.mean:,.0f}. "
                    "Set pipeline.when_full=wait, which drops none, or raise pipeline.max_lag.",
                )
            )


def _lengths(group: Group) -> list[int]:
    return [len(episode.sampled_ids) for episode in group if not episode.greedy]
