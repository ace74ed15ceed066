"""The reward of docs/tutorial.md: name the order number, in as few characters as possible."""

import re


def compute_score(solution_str: str, ground_truth: str) -> dict[str, float]:
    response = solution_str.strip()
    if re.findall(r"\d+", response) != [ground_truth]:
        return {"score": 0.0, "acc": 0.0}
    brevity = len(ground_truth) / len(response)
    return {"score": 0.5 + 0.5 * brevity, "acc": 1.0}
