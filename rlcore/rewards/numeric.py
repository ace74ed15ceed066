"""Judges answers that are a number."""

import re
from decimal import Decimal
from typing import Any

from rlcore.rewards.verdict import NO_ANSWER, BadGroundTruth, Verdict, accepted_answers, judged

# A minus that follows a digit is a subtraction, not a sign. A fraction is one number.
_NUMBER = re.compile(r"(?:(?<!\d)[-\u2212]\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:/[1-9]\d*)?")
_MARKED = re.compile(rf"#### *\$?({_NUMBER.pattern})")
_AS_PLAIN_DIGITS = str.maketrans({"\u2212": "-", ",": None, "$": None})


def marked_number(solution: str, ground_truth: Any) -> Verdict:
    """The answer is the last `#### NUMBER`."""
    return _judge_last(_MARKED.findall(solution), ground_truth)


def last_number(solution: str, ground_truth: Any) -> Verdict:
    return _judge_last(_NUMBER.findall(solution), ground_truth)


def right_numbers(ground_truth: Any) -> list[str]:
    answers = accepted_answers(ground_truth)
    if not all(map(_NUMBER.fullmatch, answers)):
        raise BadGroundTruth(ground_truth, "a number")
    return answers


def _judge_last(numbers: list[str], ground_truth: Any) -> Verdict:
    right = [_value(number) for number in right_numbers(ground_truth)]
    if not numbers:
        return NO_ANSWER
    value = _value(numbers[-1])
    return judged(value in right, f"{value.normalize():f}")


def _value(number: str) -> Decimal:
    numerator, _, denominator = number.translate(_AS_PLAIN_DIGITS).partition("/")
    return Decimal(numerator) / Decimal(denominator) if denominator else Decimal(numerator)
