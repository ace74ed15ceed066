"""Prints text that may come from data, so that it cannot steer the terminal."""

import os
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager

from rlcore.errors import UserError, exit_on_user_error

# Control characters, those that reorder or hide text, halves of characters, and line separators.
_UNSAFE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def escape(text: str) -> str:
    return "".join(ascii(c)[1:-1] if c != "\n" and unicodedata.category(c) in _UNSAFE else c for c in text)


def say(text: str = "") -> None:
    encoding = sys.stdout.encoding
    try:
        print(escape(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `| head`: the files are still to be written
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def brief(value: object) -> str:
    """On one short line."""
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:100]}..."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@contextmanager
def reporting_errors() -> Iterator[None]:
    """An error's message may quote the data too."""
    with exit_on_user_error():
        try:
            yield
        except UserError as error:
            raise UserError(escape(str(error))) from error
