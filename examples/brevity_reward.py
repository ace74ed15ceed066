"""A reward of your own: custom_reward_function.path=examples/brevity_reward.py"""

from typing import Any

from rlcore.rewards import gsm8k_score


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]
) -> dict[str, float]:
    """A right answer earns more the shorter it is. `score` is trained on, and the other numbers are logged."""
    correct = gsm8k_score(solution_str, ground_truth, method="flexible")  # 1 if the last number is right, or else 0
    return {"score": correct * max(1 - len(solution_str) / 200, 0.5), "correct": correct}
