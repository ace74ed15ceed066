"""Stands in for `verl.utils.reward_score.search_r1_like_qa_em`: exact match for question answering."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_MOST_ANSWER_TAGS = 10


def normalize_answer(s: str) -> str:
    """Lower case, without punctuation, articles or extra spaces."""
    text = s.lower().translate(_WITHOUT_PUNCTUATION)
    return " ".join(re.sub(r"\b(?:an?|the)\b", " ", text).split())


def em_check(prediction: str, golden_answers: str | Sequence[str]) -> int:
    """1 if the prediction is one of the answers, or else 0."""
    return int(normalize_answer(prediction) in _normalized(golden_answers))


def subem_check(prediction: str, golden_answers: str | Sequence[str]) -> int:
    """1 if the prediction contains one of the answers, or else 0."""
    text = normalize_answer(prediction)
    return int(any(answer in text for answer in _normalized(golden_answers)))


def extract_solution(solution_str: str) -> str | None:
    """What the last `<answer>...</answer>` holds."""
    _, opened, inside = solution_str.rpartition("</answer>")[0].rpartition("<answer>")
    return inside.partition("</answer>")[0].strip() if opened else None


def count_answer_tags(text: str) -> tuple[int, int]:
    return text.count("<answer>"), text.count("</answer>")


def compute_score(
    solution_str: str,
    ground_truth: Mapping[str, Any],
    method: str = "strict",
    format_score: float = 0.0,
    score: float = 1.0,
) -> float:
    """`score` for an answer in `ground_truth["target"]`, `format_score` for another, and 0 for none.

    A response with over ten answer tags earns a quarter of `score`.
    """
    answer = extract_solution(solution_str)
    if answer is None:
        return 0.0
    if not em_check(answer, ground_truth["target"]):
        return format_score
    return score / 4 if max(count_answer_tags(solution_str)) > _MOST_ANSWER_TAGS else score


def compute_score_subem(
    solution_str: str,
    ground_truth: Mapping[str, Any],
    method: str = "strict",
    format_score: float = 0.0,
    score: float = 1.0,
) -> float:
    """`score` for an answer that contains one of `ground_truth["target"]`, `format_score` for another, 0 for none."""
    answer = extract_solution(solution_str)
    if answer is None:
        return 0.0
    return score if subem_check(answer, ground_truth["target"]) else format_score


def _normalized(answers: str | Sequence[str]) -> list[str]:
    return [normalize_answer(answer) for answer in ([answers] if isinstance(answers, str) else answers)]
