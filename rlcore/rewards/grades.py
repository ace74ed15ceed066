"""What a reward function's result means, and what a failed grade counts for."""

import math
import reprlib
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from rlcore.errors import UserError
from rlcore.types import Grade

# Advantages are trained in float32, which a larger reward could overflow.
LARGEST_REWARD = 1e30
MAX_RESULT_ENTRIES = 256
MAX_NAME_CHARACTERS = 100
MAX_TEXT_CHARACTERS = 20_000  # of one string in a result
MAX_RESULT_CHARACTERS = 100_000  # of all the strings in a result
MAX_ERROR_CHARACTERS = 2_000

# The error of a grade starts with this if every attempt ended in a connection error or a rate limit.
SERVICE_UNAVAILABLE = "its service was unavailable"


class NoGrades(UserError):
    """The reward function failed on every sample."""


class RewardUnresponsive(NoGrades):
    """Every call of the reward hangs or cannot reach its service, so the remaining calls were not made."""


def failed(reason: str) -> Grade:
    """It has no score until one is settled on."""
    return Grade(score=math.nan, error=_shortened(reason, MAX_ERROR_CHARACTERS))


def grade_from(result: Any, needed: Collection[str] = ()) -> Grade:
    """`result` is a number, or a dict with `score`.

    The dict's other numbers are logged, its strings are kept, and its `pred` is the answer. The `needed` keys are read
    however many others there are.
    """
    entries = result if isinstance(result, Mapping) else {"score": result, "acc": result}  # as in verl
    if len(entries) > MAX_RESULT_ENTRIES:
        warnings.warn(f"Only the first {MAX_RESULT_ENTRIES} entries of a reward's result are kept.", stacklevel=1)
    kept = {_printable_name(key): value for key, value in islice(entries.items(), MAX_RESULT_ENTRIES)}
    kept |= {key: entries[key] for key in ("score", "acc", "pred", *needed) if key in entries}
    numbers = {name: float(value) for name, value in kept.items() if name != "pred" and _is_number(value)}
    texts = _texts(kept) if isinstance(result, Mapping) else {}
    if "score" not in numbers:
        reason = f"it returned {reprlib.repr(result)}, not a finite number or a dict with one as 'score'"
        return replace(failed(reason), texts=texts)
    answer = None if kept.get("pred") is None else _shortened(_as_text(kept["pred"]), MAX_TEXT_CHARACTERS)
    return Grade(numbers.pop("score"), numbers, answer=answer, texts=texts)


def _texts(entries: Mapping[str, Any]) -> dict[str, str]:
    texts = {}
    room = MAX_RESULT_CHARACTERS
    for name, value in entries.items():
        if isinstance(value, str):
            texts[name] = _shortened(value, min(room, MAX_TEXT_CHARACTERS))
            room = max(room - len(texts[name]), 0)
    return texts


def _printable_name(key: Any) -> str:
    """A key becomes part of a metric's name, so it is short and holds no control characters."""
    name = _shortened(_as_text(key), MAX_NAME_CHARACTERS)
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in name) or "''"


def _as_text(value: Any) -> str:
    try:
        return str(value)
    except (RecursionError, ValueError):  # it is nested too deeply, or is an integer with thousands of digits
        return f"<{type(value).__name__} too large to show>"


def _shortened(text: str, limit: int) -> str:
    """Returns a plain `str` that UTF-8 can encode, with a note in the place of what is over the limit."""
    start = text[:limit].encode(errors="replace").decode()
    return start if len(text) <= limit else f"{start}... [{len(text) - limit:,} more characters]"


def _is_number(value: Any) -> bool:
    try:
        return not isinstance(value, str | bytes) and abs(float(value)) <= LARGEST_REWARD
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
