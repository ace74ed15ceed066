"""Judges answers that are a number."""

import re
from decimal import Decimal
from typing import Any

from rlcore.rewards.built_in.answers import unlabelled
from rlcore.rewards.built_in.final_answer import FinalAnswer
from rlcore.rewards.built_in.markup import as_plain_text
from rlcore.rewards.built_in.units import changes_the_value, is_unit, without_powers_of_units
from rlcore.rewards.built_in.verdict import NO_ANSWER, UNPARSABLE, BadGroundTruth, Verdict, accepted_answers, judged

# A minus that follows a digit is a subtraction, not a sign. A fraction is one number, and so is `5 1/2`.
_NUMBER = re.compile(
    r"(?:(?<!\d)[-\u2212][$\u20ac\u00a3]?)?"
    r"(?:\d++ \d++/[1-9]\d*|(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:/[1-9]\d*)?)"
)
_AS_PLAIN_DIGITS = str.maketrans({"\u2212": "-", ",": None, "$": None, "\u20ac": None, "\u00a3": None})
_BEFORE_A_NUMBER = re.compile(r"[*_:\"' ]*+(?:[A-Za-z] ?= ?)?\+?[\u20ac\u00a3\u00a5\u20b9]? ?")
_GROUPED_BY_SPACES = re.compile(r"\A-?\d{1,3}(?: \d{3})+(?![\d/])")
_AFTER_HASHES = re.compile(r"#{4,}+((?:(?!####).)*+)")
# What follows the number in `#### 2. Add the tax`, and in `#### 2 Add the tax`.
_TITLE_AFTER_PUNCTUATION = re.compile(r"(?:[.):]| [-\u2013\u2014]) ++[*_]*+[^\W\d]")
_TITLE = re.compile(r" [A-Z][a-z]+ [A-Za-z]")
# What follows the number in `#### 18. I hope this helps!`, which is a sentence and not a title.
_CLOSING_SENTENCE = re.compile(
    r"\. ++(?:I|Hope|Thanks?|Let me know|(?:That|This|It)(?: is|'s)|She|He|They)\b.*[.!] *\Z"
)
_HEADING_NUMBER = re.compile(r"^ ?#{1,6} ?\d+(?:\.\d+)*+(?=[.):] +[^\W\d])", re.MULTILINE)
_ENDS_IN_OR = re.compile(r"\bor(?: maybe| perhaps| possibly)?\W*\Z", re.IGNORECASE)
_UNIT_AND_OR = re.compile(r"(?: ?[A-Za-z%]+)??[ ,(]++or(?: maybe| perhaps| possibly)?[ #]++", re.IGNORECASE)


def marked_number(final: FinalAnswer, ground_truth: Any) -> Verdict:
    """Judges the number after the last `####` that is not a Markdown heading, or else an answer block's number.

    The rest of the line may hold a unit or a noun, and nothing else.
    """
    right = _right_values(ground_truth)
    marks = list(_AFTER_HASHES.finditer(final.text))
    last_line_start = final.text.rstrip().rfind("\n")
    for place, mark in reversed(list(enumerate(marks))):
        number, rest = _leading_number(mark[1])
        if mark.end() > last_line_start:
            is_heading = bool(_TITLE_AFTER_PUNCTUATION.match(rest)) and not _CLOSING_SENTENCE.match(rest)
        else:
            is_heading = bool(_TITLE_AFTER_PUNCTUATION.match(rest) or _TITLE.match(rest))
        if number and not is_heading:
            is_one_of_two = place > 0 and _ENDS_IN_OR.search(marks[place - 1][1])
            return _judge_number(number, right) if is_unit(rest) and not is_one_of_two else UNPARSABLE
    if final.is_answer_block:
        number, rest = _leading_number(unlabelled(final.text))
        if number:
            return _judge_number(number, right) if is_unit(rest) else UNPARSABLE
    return NO_ANSWER


def last_number(final: FinalAnswer, ground_truth: Any) -> Verdict:
    """Judges the last number, unless it is scaled (`18 million`), denied (`not 18`) or one of two (`17 or 18`)."""
    right = _right_values(ground_truth)
    text = _HEADING_NUMBER.sub("", without_powers_of_units(as_plain_text(final.text)))
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return NO_ANSWER
    last = numbers[-1]
    if changes_the_value(text[last.end() :]) or text.endswith(" not ", 0, last.start()):
        return UNPARSABLE
    if len(numbers) > 1:
        previous = numbers[-2]
        is_alternative = _UNIT_AND_OR.fullmatch(text, previous.end(), last.start())
        is_percentage = text.startswith("%", last.end()) != text.startswith("%", previous.end())  # `0.5 or 50%`
        if is_alternative and not is_percentage and _value(previous[0]) != _value(last[0]):
            return UNPARSABLE
    return _judge_number(last[0], right)


def right_numbers(ground_truth: Any) -> list[str]:
    """The numbers that are right, as text. Raises BadGroundTruth if the ground truth is anything else."""
    answers = accepted_answers(ground_truth)
    if not all(map(_NUMBER.fullmatch, answers)):
        raise BadGroundTruth(ground_truth, "a number")
    return answers


def _right_values(ground_truth: Any) -> list[Decimal]:
    return [_value(number) for number in right_numbers(ground_truth)]


def _leading_number(line: str) -> tuple[str, str]:
    """The number that a line starts with and the plain text after it. Both are empty if it starts otherwise."""
    text = _BEFORE_A_NUMBER.sub("", as_plain_text(line), count=1)
    text = _GROUPED_BY_SPACES.sub(lambda groups: groups[0].replace(" ", ","), text)
    number = _NUMBER.match(text)
    return (number[0], text[number.end() :]) if number else ("", "")


def _judge_number(number: str, right: list[Decimal]) -> Verdict:
    value = _value(number)
    return judged(value in right, f"{value.normalize():f}")


def _value(number: str) -> Decimal:
    digits = number.translate(_AS_PLAIN_DIGITS)
    whole, _, fraction = digits.rpartition(" ")
    numerator, _, denominator = fraction.partition("/")
    value = Decimal(numerator) / Decimal(denominator) if denominator else Decimal(numerator)
    if not whole:
        return value
    return Decimal(whole) - value if whole.startswith("-") else Decimal(whole) + value
