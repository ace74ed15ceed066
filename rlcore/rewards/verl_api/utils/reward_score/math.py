"""Stands in for `verl.utils.reward_score.math`, which later versions of verl call `math_reward`."""

from rlcore.rewards.verl_api.utils.reward_score.math_reward import (
    compute_score,
    is_equiv,
    last_boxed_only_string,
    remove_boxed,
    strip_string,
)

__all__ = ["compute_score", "is_equiv", "last_boxed_only_string", "remove_boxed", "strip_string"]
