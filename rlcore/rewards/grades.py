"""What a reward function's result means, and what a failed grade counts for."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

from rlcore.errors import UserError
from rlcore.types import Grade

# Advantages are trained in float32, which a larger reward could overflow.
LARGEST_REWARD = 1e30


class NoGrades(UserError):
    """The reward function failed on every sample."""


def failed(reason: str) -> Grade:
    """It has no score until one is settled on."""
    return Grade(score=math.nan, error=reason)


def grade_from(result: Any) -> Grade:
    """`result` is a number, or a dict with `score` whose other numbers are logged and whose `pred` is the answer."""
    entries = result if isinstance(result, Mapping) else {"score": result, "acc": result}  # as in verl
    numbers = {str(name): float(value) for name, value in entries.items() if _is_number(value)}
    if "score" not in numbers:
        return failed(f"it returned {reprlib.repr(result)}, not a finite number or a dict with one as 'score'")
    numbers.pop("pred", None)
    answer = None if entries.get("pred") is None else str(entries["pred"])
    return Grade(numbers.pop("score"), numbers, answer=answer)


def _is_number(value: Any) -> bool:
    try:
        return not isinstance(value, str | bytes) and abs(float(value)) <= LARGEST_REWARD
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
