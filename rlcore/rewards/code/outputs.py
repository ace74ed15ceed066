"""Compares what a program printed with what a test expects."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import zip_longest

_WORD_OR_BREAK = re.compile(r"\S+|\n\s*")
_INTEGER = re.compile(r"[-+]?[0-9]+")
_NUMBER = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]{1,3})?")


def same_output(printed: str, expected: str) -> bool:
    """Whether they have the same words on the same lines. Blank lines and the width of spaces do not count."""
    if printed.strip() == expected.strip():
        return True
    return all(_same_word(*pair) for pair in zip_longest(_words(printed), _words(expected), fillvalue=""))


def _words(text: str) -> Iterator[str]:
    """Yields the words, and a newline between lines. It makes no list, since a program may print millions."""
    for match in _WORD_OR_BREAK.finditer(text.strip()):
        yield match[0].strip() or "\n"


def _same_word(printed: str, expected: str) -> bool:
    """An expected integer is exact, and an expected decimal has the tolerance of `numpy.allclose`, as in verl."""
    if printed == expected:
        return True
    if not (_NUMBER.fullmatch(printed) and _NUMBER.fullmatch(expected)):
        return False
    if _INTEGER.fullmatch(expected):
        return not _INTEGER.fullmatch(printed) and Decimal(printed) == Decimal(expected)  # `01` may be a bit string
    target = float(expected)
    return math.isfinite(target) and abs(float(printed) - target) <= 1e-8 + 1e-5 * abs(target)
