"""Finds the ground truths of the maths rewards that no answer can match.

This runs on every row before training. It looks only at the text, since math-verify takes milliseconds to parse
a formula, and since a ground truth that it cannot parse may still be a good one, which is compared as text.
"""

import re
from functools import lru_cache
from typing import Any

from rlcore.rewards.built_in.answers import has_balanced_braces, last_boxed
from rlcore.rewards.built_in.markup import without_maths_delimiters
from rlcore.rewards.built_in.verdict import BadGroundTruth, accepted_answers

MAX_ANSWER_CHARACTERS = 2000

_PLAIN_NUMBER = re.compile(r"-?\d{1,100}(?:\.\d{1,100})?")
# In JSON and Python a backslash that is not doubled turns `\frac` into a form feed, `\times` into a tab
# and `\right` into a carriage return.
_DAMAGED = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffd]|\t(?:imes|ext|heta|frac)|\right")
_OPERATOR = r"[-+*/^_=<>\u00d7\u00f7\u2212]|\\(?:times|cdot|div|pm|leq?|geq?|cup)"
_PROBLEMS = {
    "marks a missing value": re.compile(
        r"\A(?:(?i:n/a|n\.a\.?|-?nan|null|nil|<na>|tbd|tba|todo|missing|not ?found|not available|\(blank\))"
        r"|NA|NaT|None|\\N)\Z"
    ),
    "is a spreadsheet's error value": re.compile(r"\A(?:#(?:[A-Za-z][\w/]*[!?]?|#+)|Err:\d+)\Z"),
    "is a whole solution": re.compile(r"####"),
    "holds no value": re.compile(r"\A(?:[-?.,;:!_*/\"'{}\s\u2013\u2014\u2026]|\\(?:text|mathrm)\b|\[\])*+\Z"),
    # A sign alone answers "which is larger?", and `0^+`, `B-` and `C++` are answers too.
    "ends in an operator": re.compile(rf"(?:[\d}})\]]|\b[a-z]) ?(?:{_OPERATOR})\Z|\\(?:sqrt|[dt]?frac)\Z"),
    "starts with an operator": re.compile(r"\A[*/^=] ?[\w(\\]"),
    "has two operators in a row": re.compile(r"\d ?(?:[-+/] ?[*/]|\* ?/) ?\d"),
    "has a fraction or root with a part missing": re.compile(
        r"\\(?:sqrt|[dt]?frac(?:\{[^{}]*\})?)\{\s*\}|\\[dt]?frac\{[^{}]*\}\Z"
    ),
    "divides by zero": re.compile(r"\A-?(?:\d+ ?/ ?0|\\[dt]?frac\{\d+\}\{0\})\Z"),
}
_BRACKET = re.compile(r"[()\[\]]")
_NEEDS_NO_PARTNER = re.compile(r"\A\w\)|\\(?:left|right)\.")  # the choice `B)`, and LaTeX's invisible bracket


def maths_answers(ground_truth: Any) -> list[str]:
    """The answers that are right, as LaTeX. Raises BadGroundTruth if one of them is no answer that a model can give."""
    answers = accepted_answers(ground_truth)
    if all(map(_PLAIN_NUMBER.fullmatch, answers)):
        return answers
    originals = ground_truth if isinstance(ground_truth, list | tuple) else [ground_truth]
    for original in originals:
        problem = _problem_with(str(original))
        if problem:
            raise BadGroundTruth(ground_truth, f"an answer that a response can match (it {problem})")
    return [_unboxed(answer) for answer in answers]


def _unboxed(answer: str) -> str:
    boxed = last_boxed(answer)
    return answer if boxed is None else boxed


@lru_cache(maxsize=65536)
def _problem_with(original: str) -> str | None:
    """What is wrong with one ground truth, as the end of a sentence about it, or None."""
    if _DAMAGED.search(original):
        return "has a control character, as when a backslash is lost"
    text = without_maths_delimiters(_unboxed(original)).strip()
    if len(text) > MAX_ANSWER_CHARACTERS:
        return f"has over {MAX_ANSWER_CHARACTERS:,} characters"
    if not has_balanced_braces(text):
        return "has unbalanced braces"
    # Brackets are only counted, since `[1, 2)` and `]1, 2]` are intervals.
    if len(_BRACKET.findall(text)) % 2 and not _NEEDS_NO_PARTNER.search(text):
        return "has unbalanced brackets"
    return next((problem for problem, pattern in _PROBLEMS.items() if pattern.search(text)), None)
