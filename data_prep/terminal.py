"""Prints text that may come from data, with terminal control characters escaped."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from rlcore.data.errors import escape
from rlcore.errors import UserError, exit_on_user_error


class ArgumentParser(argparse.ArgumentParser):
    """Escapes its error messages, which may quote a file's name."""

    def error(self, message: str) -> NoReturn:
        super().error(escape(message))


def say(text: str = "") -> None:
    encoding = sys.stdout.encoding
    try:
        print(escape(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `| head`: the files are still to be written
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def counted(number: int, noun: str) -> str:
    """Formats a count with its noun, as in "1 row" and "1,024 rows"."""
    plural = "" if number == 1 else "s"
    return f"{number:,} {noun}{plural}"


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Like `exit_on_user_error`, but also escapes the message, which may quote the data."""
    with exit_on_user_error():
        try:
            yield
        except UserError as error:
            raise UserError(escape(str(error))) from error
