"""Countdown: reach a target from some numbers, each used once, with + - * and /."""

import ast
import json
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from itertools import permutations
from typing import Any

from rlcore.rewards.built_in.answers import boxed_or_tagged
from rlcore.rewards.built_in.final_answer import FinalAnswer
from rlcore.rewards.built_in.markup import without_markdown, without_maths_delimiters
from rlcore.rewards.built_in.verdict import NO_ANSWER, UNPARSABLE, BadGroundTruth, Verdict, judged

_MAX_CHARACTERS = 200
_EXPRESSION = re.compile(rf"[0-9+\-*/() ]{{1,{_MAX_CHARACTERS}}}")
_OPERATORS: dict[type, tuple[str, Callable[[Fraction, Fraction], Fraction]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv),
}
_AS_PYTHON = {"\u00d7": "*", "\u00f7": "/", "\u2212": "-", r"\times": "*", r"\cdot": "*", r"\div": "/"}
_AS_PYTHON |= {r"\left(": "(", r"\right)": ")"}


def puzzle(ground_truth: Any) -> tuple[list[int], int]:
    """The numbers and the target, from a record or its JSON. Raises BadGroundTruth if no expression could use them."""
    try:
        record = json.loads(ground_truth) if isinstance(ground_truth, str) else ground_truth
        listed = record["numbers"] if "numbers" in record else record["nums"]
        if isinstance(listed, str | dict):
            raise TypeError("the numbers are not a list")
        numbers = sorted(map(_whole_number, listed))
        target = _whole_number(record["target"])
    except (TypeError, KeyError, ValueError, OverflowError):
        raise BadGroundTruth(ground_truth, "a record with a list of whole 'numbers' and a whole 'target'") from None
    if not numbers or numbers[0] < 0:
        raise BadGroundTruth(ground_truth, "a puzzle with at least one number, and none that is negative")
    if len("+".join(map(str, numbers))) > _MAX_CHARACTERS:
        raise BadGroundTruth(ground_truth, f"a puzzle whose numbers fit an expression of {_MAX_CHARACTERS} characters")
    return numbers, target


def judge_final_answer(final: FinalAnswer, ground_truth: Any) -> Verdict:
    """The answer is an expression in `<answer>` tags or a box. It is walked, and never run as code."""
    numbers, target = puzzle(ground_truth)
    answer = boxed_or_tagged(final)
    if not answer:
        return NO_ANSWER
    answer = without_maths_delimiters(without_markdown(answer)).removesuffix(".")
    for written, sign in _AS_PYTHON.items():
        answer = answer.replace(written, sign)
    expression = re.sub(rf" ?= ?{target}$", "", " ".join(answer.split()))
    if not _EXPRESSION.fullmatch(expression):
        return UNPARSABLE
    try:
        value = _evaluate(ast.parse(expression, mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return UNPARSABLE
    used = sorted(map(int, re.findall(r"\d+", expression)))
    return judged(value == target and used == numbers, f"{value} from {used}")


def solve(ground_truth: Any) -> str | None:
    """An expression that reaches the target, if there is one."""
    numbers, target = puzzle(ground_truth)

    def search(terms: list[tuple[Fraction, str]]) -> str | None:
        if len(terms) == 1:
            return terms[0][1] if terms[0][0] == target else None
        for first, second in permutations(range(len(terms)), 2):
            a, left = terms[first]
            b, right = terms[second]
            rest = [term for place, term in enumerate(terms) if place not in (first, second)]
            for sign, apply in _OPERATORS.values():
                if (sign in "+*" and first > second) or (sign == "/" and not b):
                    continue
                if found := search([*rest, (apply(a, b), f"({left} {sign} {right})")]):
                    return found
        return None

    return search([(Fraction(number), str(number)) for number in numbers])


def _whole_number(value: Any) -> int:
    number = int(value)
    if number != value and not isinstance(value, str):
        raise ValueError(f"{value} is not a whole number")
    return number


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int(number)):
            return Fraction(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)][1](_evaluate(left), _evaluate(right))
    raise ValueError("not arithmetic")
