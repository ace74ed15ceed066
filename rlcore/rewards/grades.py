"""What a reward function's result means, and what a failed grade counts for."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rlcore.errors import UserError
from rlcore.types import Grade, Trajectory

# Advantages are trained in float32, which a larger reward could overflow.
LARGEST_REWARD = 1e30


class NoGrades(UserError):
    """The reward function failed on every sample."""


def failed(reason: str) -> Grade:
    return Grade(score=0.0, error=reason)


def grade_from(result: Any) -> Grade:
    """`result` is a number, or a dict with `score` whose other numbers are logged."""
    entries = result if isinstance(result, Mapping) else {"score": result}
    numbers = {str(name): float(value) for name, value in entries.items() if _is_number(value)}
    if "score" not in numbers:
        return failed(f"it returned {reprlib.repr(result)}, not a finite number or a dict with one as 'score'")
    return Grade(numbers.pop("score"), numbers)


def settle_failures(trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    """Gives a failed grade its group's lowest score, or the lowest of all if its whole group failed."""
    lowest: dict[int, float] = {}
    for trajectory in trajectories:
        if trajectory.grade.error is None:
            lowest[trajectory.group] = min(trajectory.grade.score, lowest.get(trajectory.group, math.inf))
    if not lowest:
        raise NoGrades(
            f"The reward function failed on all {len(trajectories)} samples. "
            f"On the first, {trajectories[0].grade.error}"
        )
    overall = min(lowest.values())
    return [
        t if t.grade.error is None else replace(t, grade=replace(t.grade, score=lowest.get(t.group, overall)))
        for t in trajectories
    ]


def _is_number(value: Any) -> bool:
    try:
        return not isinstance(value, str | bytes) and abs(float(value)) <= LARGEST_REWARD
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
