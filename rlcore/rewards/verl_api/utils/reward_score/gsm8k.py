"""Stands in for `verl.utils.reward_score.gsm8k`."""

import re
from decimal import Decimal
from typing import Any

from rlcore.rewards.verl_api._answers import judge_response

_GRADERS = {"strict": "gsm8k", "flexible": "last_number"}
_NUMBER = re.compile(r"-?(?:\d+(?:\.\d+)?|\.\d+)")


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    """The number after `####`, or with `flexible` the last number, without its commas. None if there is none."""
    answer = judge_response(_GRADERS[method], solution_str, "0").answer
    if answer is None or not _NUMBER.fullmatch(answer):
        return answer
    # Callers compare it as text, so `2.50` must keep the zero that the grader drops.
    written = reversed(_NUMBER.findall(solution_str.replace(",", "")))
    return next((number for number in written if Decimal(number) == Decimal(answer)), answer)


def compute_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    """`score` for the right number, `format_score` for another, and 0 for none."""
    verdict = judge_response(_GRADERS[method], solution_str, ground_truth)
    return {"correct": score, "wrong": format_score}.get(verdict.outcome, 0.0)
