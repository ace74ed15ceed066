"""Judges answers that are mathematics, with math-verify. It takes a second to import."""

import logging
import threading
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout

from rlcore.rewards.built_in.ground_truths import MAX_ANSWER_CHARACTERS, maths_answers
from rlcore.rewards.built_in.markup import without_markdown, without_maths_delimiters
from rlcore.rewards.built_in.notation import as_standard_latex, ignored_details
from rlcore.rewards.built_in.verdict import NO_ANSWER, UNPARSABLE, Verdict, judged
from rlcore.rewards.math_verify_repair import repair_math_verify

SECONDS = 5
_RELATIVE_GAP = 1e-4
_WHOLE_BOX = LatexExtractionConfig(
    try_extract_without_anchor=False,
    boxed_match_priority=0,
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False),
)

repair_math_verify()
logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limits are off


def judge(answer: str | None, ground_truth: Any) -> Verdict:
    """`answer` has been taken from the response already. Raises TimeoutError if it cannot be settled in time."""
    golds = maths_answers(ground_truth)
    if not answer:
        return NO_ANSWER
    if len(answer) > MAX_ANSWER_CHARACTERS:
        return UNPARSABLE
    # The limit works by a signal, which only the main thread can have.
    seconds = SECONDS if threading.current_thread() is threading.main_thread() else None
    try:
        return timeout(seconds)(_judge)(answer, golds)
    except TimeoutException:
        raise TimeoutError(f"math-verify took over {SECONDS} s on the answer {answer[:100]!r}") from None


def _judge(answer: str, golds: list[str]) -> Verdict:
    value = read(answer)
    same_text = _squeeze(answer) in map(_squeeze, golds)
    if value is None:
        return judged(True, _squeeze(answer)) if same_text else UNPARSABLE
    details = ignored_details(answer)
    spelling = " ".join([_spell(answer, value), *details])
    if same_text:
        return judged(True, spelling)
    if _has_false_equation(value):
        return judged(False, spelling)
    # An answer may leave out the base that the question names, but it may not state another.
    comparable = [gold for gold in golds if not details or ignored_details(gold) in ([], details)]
    return judged(any(_matches(read(gold), value) for gold in comparable), spelling)


@lru_cache(maxsize=4096)
def read(latex: str) -> Any:
    """A sympy value, or None. The box makes the parser take all of the text, and not the last number in it."""
    text = as_standard_latex(latex)
    if text is None:
        return None
    boxed = f"\\boxed{{{text}}}"
    try:
        values = parse(boxed, [_WHOLE_BOX], "no_fallback", "first_match", parsing_timeout=None, raise_on_error=True)
    except Exception:  # without raise_on_error it would swallow the time limit too
        return None
    return next(iter(values), None)


def _matches(gold: Any, value: Any) -> bool:
    """Whether the value equals the ground truth, or only lists ways to write it, as `1/2 or 0.5` does."""
    if _equal(gold, value):
        return True
    is_list = isinstance(value, sympy.FiniteSet) and len(value.args) > 1
    return is_list and all(_equal(gold, item) for item in value.args)


def _has_false_equation(value: Any) -> bool:
    """Whether the answer equates numbers that differ, as `4 = 5` does. math-verify reads only the last side."""
    if isinstance(value, sympy.FiniteSet | sympy.Tuple):
        return any(map(_has_false_equation, value.args))
    links = value.args if isinstance(value, sympy.And) else [value]  # `a = b = c` is read as `a = b` and `b = c`
    sides = [side for link in links if isinstance(link, sympy.Eq) for side in link.args]
    numbers = [side for side in dict.fromkeys(sides) if _number_in(side) is not None]
    return not all(_equal(a, b) or _is_rounded(a, b) or _is_rounded(b, a) for a, b in pairwise(numbers))


def _is_rounded(exact: Any, decimal: Any) -> bool:
    """Whether `decimal` is `exact` rounded to the places that it shows, as in `25/3 = 8.33`."""
    with suppress(Exception):  # sympy raises many kinds on what is not a real number
        places = len(f"{float(decimal):.15g}".partition(".")[2])
        return bool(decimal.is_Float and places and round(float(exact), places) == float(decimal))
    return False


def _equal(gold: Any, value: Any) -> bool:
    try:
        # math-verify takes a difference under 1e-15 for none, unless it is asked for more digits.
        if gold is None or not verify(gold, value, numeric_precision=60, timeout_seconds=None, raise_on_error=True):
            return False
        # It also rounds to six decimals, which makes all small numbers alike. `25\%` may match 25, as it allows.
        gold = _number_in(gold)
        value = _number_in(value)
        if gold is None or value is None or any(x.has(sympy.UnevaluatedExpr) for x in (gold, value)):
            return True
        return gold == value or bool(abs((gold - value).evalf()) <= _RELATIVE_GAP * abs(gold.evalf()))
    except Exception:  # sympy raises many kinds on what it cannot compare
        return False


def _number_in(value: Any) -> Any:
    """The value if it is a number, the 5 of `x = 5`, or None."""
    if isinstance(value, sympy.Eq) and value.lhs.is_Symbol:
        value = value.rhs
    return value if isinstance(value, sympy.Expr) and value.is_number else None


def _spell(answer: str, value: Any) -> str:
    with suppress(Exception):
        number = _number_in(value)
        return str(value) if number is None else f"{float(number.doit()):.12g}"
    return _squeeze(answer)


def _squeeze(latex: str) -> str:
    return "".join(without_maths_delimiters(without_markdown(latex)).split())
