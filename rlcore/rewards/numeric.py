"""Rewards for tasks whose answer is a number."""

import re
from decimal import Decimal
from typing import Any

# A minus that follows a digit is a subtraction, not a sign. A fraction is one number.
_NUMBER = r"(?:(?<!\d)[-\u2212]\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:/[1-9]\d*)?"
_AS_PLAIN_DIGITS = str.maketrans({"\u2212": "-", ",": None, "$": None})


def gsm8k(solution: str, ground_truth: Any) -> float:
    """1 if the last `#### NUMBER` is the answer."""
    return _last_is_right(re.findall(rf"#### *\$?({_NUMBER})", solution), ground_truth)


def last_number(solution: str, ground_truth: Any) -> float:
    """1 if the last number in the text is the answer."""
    return _last_is_right(re.findall(_NUMBER, solution), ground_truth)


def _last_is_right(numbers: list[str], ground_truth: Any) -> float:
    answer = str(ground_truth).strip()
    if not re.fullmatch(_NUMBER, answer):
        raise ValueError(f"the ground truth {ground_truth!r} is not a number")
    return float(bool(numbers) and _value(numbers[-1]) == _value(answer))


def _value(number: str) -> Decimal:
    numerator, _, denominator = number.translate(_AS_PLAIN_DIGITS).partition("/")
    return Decimal(numerator) / Decimal(denominator) if denominator else Decimal(numerator)
