"""A reward of your own: custom_reward_function.path=examples/brevity_reward.py"""

import re
from typing import Any


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]
) -> dict[str, float]:
    """A right answer earns more the shorter it is. `score` is trained on, and the other numbers are logged."""
    correct = re.findall(r"\d+", solution_str)[-1:] == [str(ground_truth)]
    return {"score": correct * max(1 - len(solution_str) / 200, 0.5), "correct": correct}
