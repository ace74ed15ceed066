"""Faults that the user can fix, and how a command reports them."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A fault in settings, data or set-up. The message names the cause and the remedy."""


class RunStopped(Exception):
    """The run has gone wrong in a way that more steps would not mend. The message has the evidence."""


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Ends the process with the message alone: status 2, or 3 for a run that was stopped."""
    try:
        yield
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except RunStopped as error:
        print(f"Stopped: {error}", file=sys.stderr)
        sys.exit(3)


def first_line(error: BaseException) -> str:
    """What a library's error says, without the pages of advice that some of them add."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def suggest(word: str, choices: Iterable[str], likeness: float = 0.6) -> str:
    """A sentence that names the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=likeness)
    return f" Did you mean {nearest[0]}?" if nearest else ""
