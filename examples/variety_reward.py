"""A part of the reward of your own: trainer.plugins=examples/variety_reward.py

Add it to the built-in reward with reward.weights.accuracy=1 reward.weights.variety=0.2.
"""

from typing import Any

from rlcore.plugins import reward


@reward("variety")
def variety(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> float:
    """The share of the response's runs of eight characters that are new. It falls when a response repeats itself."""
    runs = [solution_str[start : start + 8] for start in range(max(len(solution_str) - 7, 1))]
    return len(set(runs)) / len(runs)
