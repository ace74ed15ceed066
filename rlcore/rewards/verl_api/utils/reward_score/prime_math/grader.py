"""Stands in for `verl.utils.reward_score.prime_math.grader`."""

import math
from typing import Any

from rlcore.rewards.verl_api._answers import same_answer


def math_equal(
    prediction: Any,
    reference: Any,
    include_percentage: bool = True,
    tolerance: float = 1e-4,
    timeout: float = 10.0,
    pi: float = math.pi,
) -> bool:
    """Whether two answers have the same value.

    Plain numbers may differ by the relative `tolerance`, and with `include_percentage` by a factor of 100. The maths
    reward compares all else, within its own time limit, and with the exact value of pi.
    """
    try:
        predicted = float(prediction)
        expected = float(reference)
    except (TypeError, ValueError):
        return same_answer(prediction, reference)
    scales = [1, 100, 0.01] if include_percentage else [1]
    return any(math.isclose(predicted, expected * scale, rel_tol=tolerance) for scale in scales)
