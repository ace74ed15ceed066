"""Prints text that may come from data, so that it cannot steer the terminal."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from rlcore.data.errors import escape
from rlcore.errors import UserError, exit_on_user_error


class ArgumentParser(argparse.ArgumentParser):
    """Its errors may quote a file's name."""

    def error(self, message: str) -> NoReturn:
        super().error(escape(message))


def say(text: str = "") -> None:
    encoding = sys.stdout.encoding
    try:
        print(escape(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `| head`: the files are still to be written
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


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
