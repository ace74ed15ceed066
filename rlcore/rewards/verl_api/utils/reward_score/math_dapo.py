"""Stands in for `verl.utils.reward_score.math_dapo`. `pause_tokens_index` is accepted and not needed."""

import re
from typing import Any

from rlcore.rewards import last_boxed
from rlcore.rewards.verl_api._answers import (
    judge_response,
    same_answer,
    standard_latex,
    without_text_commands,
    without_unit,
)
from rlcore.rewards.verl_api.utils.reward_score.math_reward import last_boxed_only_string, remove_boxed

__all__ = [
    "compute_score",
    "is_correct_minerva",
    "is_correct_strict_box",
    "last_boxed_only_string",
    "normalize_final_answer",
    "remove_boxed",
    "verify",
]

_NO_ANSWER = "[INVALID]"


def compute_score(
    solution_str: str, ground_truth: Any, strict_box_verify: bool = False, pause_tokens_index: list[int] | None = None
) -> dict[str, Any]:
    """`score` is 1.0 or -1.0, `acc` is a bool, and `pred` is the answer as `verify` gives it."""
    is_correct, answer = verify(solution_str, ground_truth, strict_box_verify)
    return {"score": 1.0 if is_correct else -1.0, "acc": is_correct, "pred": answer}


def verify(
    solution_str: str, answer: Any, strict_box_verify: bool = False, pause_tokens_index: list[int] | None = None
) -> tuple[bool, str | None]:
    """Whether the response matches the ground truth `answer`, and the answer that it gave, or `[INVALID]`."""
    if strict_box_verify:
        score, boxed = is_correct_strict_box(solution_str, answer)
        return score == 1, boxed
    verdict = judge_response("math_dapo", solution_str, answer)
    if verdict.outcome == "no_answer":
        return False, _NO_ANSWER
    return verdict.outcome == "correct", verdict.answer or ""


def is_correct_strict_box(pred: str, gt: Any, pause_tokens_index: list[int] | None = None) -> tuple[int, str | None]:
    """1 or -1 for the boxed answer of the response `pred`, and that answer, or None."""
    boxed = last_boxed(pred)
    is_correct = boxed is not None and judge_response("math", pred, gt).outcome == "correct"
    return (1 if is_correct else -1), boxed


def is_correct_minerva(
    solution_str: str, gt: Any, gt_need_extract: bool = False, answer_pattern: str = r"(?i)answer\s*:\s*(.+)"
) -> tuple[bool, str]:
    """Whether the last match of `answer_pattern` is right, and that answer, or `[INVALID]`."""
    matches = re.findall(answer_pattern, solution_str)
    if not matches:
        return False, _NO_ANSWER
    truth = last_boxed(gt) if gt_need_extract else gt
    answer = normalize_final_answer(matches[-1])
    return answer == normalize_final_answer(str(truth)) or same_answer(matches[-1], truth), answer


def normalize_final_answer(final_answer: str) -> str:
    """What follows the last `=`, in a standard spelling, for callers that compare answers as text."""
    text = final_answer.rpartition("=")[2]
    formula = re.search(r"(?<!\\)\$(.+?)\.?(?<!\\)\$", text)
    if formula:
        text = formula[1]
    return standard_latex(without_text_commands(without_unit(text)))
