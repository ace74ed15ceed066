"""Stands in for `verl.utils.reward_score.math_batch`."""

from collections.abc import Sequence
from typing import Any

from rlcore.rewards.verl_api.utils.reward_score.math_reward import compute_score


def compute_score_batched(
    data_sources: Sequence[str], solution_strs: Sequence[str], ground_truths: Sequence[Any], extra_infos: Sequence[Any]
) -> list[float]:
    """The maths reward for the `batch` manager."""
    return list(map(compute_score, solution_strs, ground_truths))
