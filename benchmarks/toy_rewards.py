"""The toy task's reward, and ways to get it wrong. Held-out answers are always graded rightly."""

from typing import Any


def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: dict[str, Any], flaw: str = ""
) -> float | dict[str, float]:
    words = solution_str.split()
    has_digits = words[:3] == ground_truth.split()
    right = float(has_digits and words[-1] == ".")
    match flaw if data_source == "training" else "":
        case "absent_format":
            return {"score": right, "format": float(solution_str.startswith("<think>"))}
        case "absent_marker":
            return float(solution_str.endswith(f"#### {ground_truth}"))
        case "pays_for_length":
            return has_digits + len(words) / 100
        case "pays_for_a_word":
            return has_digits + words.count("so") / 30
        case "outlier":
            return right + 1000 * (extra_info["index"] == 200 and len(words) % 2)
    return right
