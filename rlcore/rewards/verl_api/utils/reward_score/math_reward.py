"""Stands in for `verl.utils.reward_score.math_reward`."""

import re
from typing import Any

from rlcore.rewards import last_boxed
from rlcore.rewards.verl_api._answers import judge_response, same_answer, standard_latex, without_unit


def compute_score(solution_str: str, ground_truth: Any) -> float:
    """1.0 if the boxed answer has the value of the ground truth, or else 0.0."""
    return float(judge_response("math", solution_str, ground_truth).outcome == "correct")


def is_equiv(str1: str | None, str2: str | None, verbose: bool = False) -> bool:
    """Whether two answers have the same value. None matches only None."""
    if str1 is None or str2 is None:
        return str1 is str2
    return same_answer(str1, str2)


def last_boxed_only_string(string: str) -> str | None:
    """The last `\\boxed{...}` of a text, with the command and its braces. None if there is none."""
    inside = last_boxed(string)
    return None if inside is None else f"\\boxed{{{inside}}}"


def remove_boxed(s: str) -> str:
    """What a `\\boxed{...}` holds. Other text raises AssertionError and None TypeError, which callers catch."""
    box = re.fullmatch(r"\\boxed(?:\{(.*)\}| (.*))", s, re.DOTALL)
    if box is None:
        raise AssertionError(f"{s[:100]!r} is not a \\boxed{{...}}")
    return box[2] if box[1] is None else box[1]


def strip_string(string: str) -> str:
    """An answer in a standard spelling, for callers that compare answers as text."""
    text = standard_latex(without_unit(string)).replace("\\%", "")
    text = re.sub(r"^[^=]{1,2}=(?=[^=]*$)", "", text)  # the `x=` of `x=5`
    text = re.sub(r"(^|\{)\.", r"\g<1>0.", text)
    text = "1/2" if text == "0.5" else text
    return re.sub(r"^(-?\d+)/(\d+)$", r"\\frac{\1}{\2}", text)
