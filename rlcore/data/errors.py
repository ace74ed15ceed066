"""Errors about data: where the bad row is, and a message that is safe to print."""

import unicodedata
from typing import NamedTuple

from rlcore.errors import UserError

# Control characters, those that reorder or hide text, surrogates, and line separators.
_UNSAFE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")


class Place(NamedTuple):
    file: str
    row: int
    line: int | None

    def __str__(self) -> str:
        line = f"; line {self.line}" if self.line else ""
        return f"{self.file}, row {self.row} (counting from 0{line})"


class DataError(UserError):
    """An error in the data. The message may quote file names and cells, so control characters in it are escaped."""

    def __init__(self, message: str) -> None:
        super().__init__(escape(message))


def escape(text: str) -> str:
    """Escapes each character that could control a terminal, as in `\\x1b`. Newlines are kept."""
    return "".join(ascii(c)[1:-1] if c != "\n" and unicodedata.category(c) in _UNSAFE_CATEGORIES else c for c in text)


def brief(value: object) -> str:
    """Quotes a value on one short line."""
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:100]}..."
