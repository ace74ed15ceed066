"""Errors about data: where the bad row is, and a message that is safe to print."""

import unicodedata
from typing import NamedTuple

from rlcore.errors import UserError

# Control characters, those that reorder or hide text, halves of characters, and line separators.
_UNSAFE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")


class Place(NamedTuple):
    file: str
    row: int
    line: int | None

    def __str__(self) -> str:
        line = f"; line {self.line}" if self.line else ""
        return f"{self.file}, row {self.row} (counting from 0{line})"


class DataError(UserError):
    """Its message may quote file names, column names and cells, so terminal escapes in it are written as text."""

    def __init__(self, message: str) -> None:
        super().__init__(escape(message))


def escape(text: str) -> str:
    """Spells out each character that could steer a terminal, as in `\\x1b`. Line ends stay."""
    return "".join(ascii(c)[1:-1] if c != "\n" and unicodedata.category(c) in _UNSAFE_CATEGORIES else c for c in text)


def brief(value: object) -> str:
    """Quotes a value on one short line."""
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:100]}..."
