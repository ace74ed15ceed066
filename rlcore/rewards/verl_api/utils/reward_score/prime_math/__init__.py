"""Stands in for `verl.utils.reward_score.prime_math`."""

import re
from typing import Any

from rlcore.rewards import last_boxed
from rlcore.rewards.verl_api._answers import same_answer
from rlcore.rewards.verl_api.utils.reward_score.prime_math import math_normalize
from rlcore.rewards.verl_api.utils.reward_score.prime_math.grader import math_equal

__all__ = ["compute_score", "grade_answer", "match_answer", "math_equal", "math_normalize", "remove_boxed"]

_BEFORE_AN_ANSWER = re.compile(r"\b(?:answers?\s*:|is|are|be|get)[\s:]+|=|:\s", re.IGNORECASE)
_ANSWER_LABEL = re.compile(r"\banswers?(?:\s*:| is\b| are\b):?", re.IGNORECASE)
_AFTER_AN_ANSWER = re.compile(r" (?:is|are) (?:the )?answers?\b", re.IGNORECASE)


def compute_score(model_output: Any, ground_truth: Any) -> tuple[bool, bool, str]:
    """Whether the response is right, whether it is well formed (right, or in steps with a box), and its answer."""
    response = str(model_output)
    _, answer = match_answer(response)
    is_correct = grade_answer(answer, ground_truth)
    return is_correct, is_correct or ("Step 2:" in response and "\\box" in response), answer


def match_answer(response: str) -> tuple[bool, str]:
    """Whether an answer with a digit was marked by a box or by words such as `the answer is`, and the answer."""
    answer = last_boxed(response)
    if not answer:
        statement = _AFTER_AN_ANSWER.split(_ANSWER_LABEL.split(response)[-1])[0]
        sentence = statement.strip().split(". ")[0 if statement != response else -1]
        answer = _BEFORE_AN_ANSWER.split(sentence)[-1].strip()
    is_marked = answer != response.strip()
    return is_marked and any(character.isdigit() for character in answer), answer


def grade_answer(given_answer: str | None, ground_truth: Any) -> bool:
    """Whether an answer has the value of the ground truth."""
    return same_answer(given_answer, ground_truth)


def remove_boxed(s: str | None) -> str | None:
    """What a `\\boxed{...}` holds, or None for anything else."""
    box = re.fullmatch(r"\\boxed\{(.*)\}", s or "", re.DOTALL)
    return box[1] if box else None


def _last_boxed_only_string(string: str) -> str | None:
    """What the last box holds. Unlike its namesake in `math_reward`, this leaves the command out."""
    return last_boxed(string)
