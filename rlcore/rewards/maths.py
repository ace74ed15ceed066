"""Judges answers that are mathematics, with math-verify. It takes a second to import."""

import logging
import re
import threading
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.antlr_parser import PSParser
from math_verify import LatexExtractionConfig, parse, verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout

from rlcore.rewards.verdict import NO_ANSWER, UNPARSABLE, Verdict, accepted_answers, judged

SECONDS = 5
MAX_ANSWER_CHARACTERS = 2000
_RELATIVE_GAP = 1e-4
_EXPONENT = re.compile(r"^([-+]?\d+(?:\.\d+)?)[eE]\+?(-?\d+)$")
_DELIMITERS = re.compile(r"(?<!\\)(?:\$|\\[()\[\]])")
_SPACE = re.compile(r"(?:\s|\\[ ,;]|~)+")
_SPACED_NUMBER = re.compile(rf"-?\d+(?:{_SPACE.pattern}\d+)+(?:\.\d+)?")
_WORD = re.compile(r"[A-Za-z]{4,}")
# math-verify's own rule for units also takes the `t` from `4t`. Here a unit is text, or a word after a number.
_UNIT = re.compile(
    r"(?<=[\d}i])(?:(?:\s|\\[ ,;]|~)*\\(?:text|mbox|mathrm(?!\{[ei]\})) ?\{[^{}\d]*\}(?:\^\{?\d\}?)?$"
    r"|(?<=\d) (?:[a-z]{3,}|[cmk]m|kg|ft|in)(?: [a-z]+)*$)"
)
# Words that change the value. Later in a unit, as in `cm squared`, they do not.
_NO_UNIT = re.compile(
    r"(?:\\[a-z]+|\W)*\b(?:hundred|thousand|[mb]illion|trillion|dozen|squared|cubed|factorial|or)s?\b"
)
_WHOLE_BOX = LatexExtractionConfig(
    try_extract_without_anchor=False,
    boxed_match_priority=0,
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False),
)

# Hydra pins antlr 4.9. The parser made for that version lacks a rule that its caller asks about, so `25\%` fails.
if not hasattr(PSParser.AtomContext, "FUNC_GAMMA"):
    PSParser.AtomContext.FUNC_GAMMA = lambda _: None
logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limits are off


def judge(answer: str | None, ground_truth: Any) -> Verdict:
    """`answer` has been taken from the response already. Raises TimeoutError if it cannot be settled in time."""
    golds = accepted_answers(ground_truth)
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
    return judged(same_text or any(_equal(read(gold), value) for gold in golds), _spell(answer, value))


@lru_cache(maxsize=4096)
def read(latex: str) -> Any:
    """A sympy value, or None. The box makes the parser take all of the text, and not the last number in it."""
    text = " ".join(_DELIMITERS.sub("", latex).split())
    text = text if text.endswith("\\right.") else text.removesuffix(".")
    if unit := _UNIT.search(text):
        if _NO_UNIT.match(unit[0]):
            return None
        text = text[: unit.start()]
    if _SPACED_NUMBER.fullmatch(text):  # the parser would add its groups up
        text = _SPACE.sub("", text)
    elif _WORD.fullmatch(text):  # as a product of its letters, it would equal its anagrams
        text = f"\\text{{{text}}}"
    boxed = "\\boxed{" + _EXPONENT.sub(r"\1 \\times 10^{\2}", text) + "}"
    try:
        values = parse(boxed, [_WHOLE_BOX], "no_fallback", "first_match", parsing_timeout=None, raise_on_error=True)
    except Exception:  # without raise_on_error it would swallow the time limit too
        return None
    return next(iter(values), None)


def _equal(gold: Any, value: Any) -> bool:
    try:
        # math-verify takes a difference under 1e-15 for none, unless it is asked for more digits.
        if gold is None or not verify(gold, value, numeric_precision=60, timeout_seconds=None, raise_on_error=True):
            return False
        # It also rounds to six decimals, which makes all small numbers alike. `25\%` may match 25, as it allows.
        gold, value = _number_in(gold), _number_in(value)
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
        return str(value) if (number := _number_in(value)) is None else f"{float(number.doit()):.12g}"
    return _squeeze(answer)


def _squeeze(latex: str) -> str:
    return "".join(_DELIMITERS.sub("", latex).split())
