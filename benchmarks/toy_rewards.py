"""The reward of the toy task: the response starts with the right digits and ends with a full stop."""


def compute_score(solution_str: str, ground_truth: str) -> float:
    words = solution_str.split()
    return float(words[:3] == ground_truth.split() and words[-1] == ".")
