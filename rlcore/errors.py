"""The errors that end a command with a message instead of a traceback, and how they are reported."""

import difflib
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rlcore.secrets.redaction import printable


class UserError(Exception):
    """An error in the settings, the data or the set-up. The message names the cause and the remedy."""


class RunStopped(Exception):
    """Training has gone wrong in a way that more steps would not fix. The message gives the evidence."""


class RunFailed(Exception):
    """An error on a worker. The message gives the root cause, so the driver's traceback would add nothing."""


class WorkersLost(RunFailed):
    """A worker, an engine or a node has died or hangs. Restarting the workers may help."""


class EnginesLost(WorkersLost):
    """A pipelined run has no engine left. The trainer's state can still be saved."""


@contextmanager
def writing_files(place: object) -> Iterator[None]:
    """Turns a failed write into a `UserError`.

    safetensors and tokenizers do not raise `OSError`, so their errors are recognised by their text.
    """
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        raise UserError(f"Cannot write {place}: {first_line(error)}") from error


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Prints a known error without a traceback, and exits.

    The exit status is 2 for `UserError`, 3 for `RunStopped` and 1 for `RunFailed`. Any other error gets its traceback
    and status 1. Secrets and terminal escape codes are removed from what is printed.
    """
    try:
        yield
    except UserError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2)
    except RunStopped as error:
        print(printable(f"Stopped: {error}"), file=sys.stderr)
        sys.exit(3)
    except RunFailed as error:
        print(printable(f"Failed: {error}"), file=sys.stderr)
        sys.exit(1)
    except Exception:  # Python would print it as it is, and Hydra would add the command line
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(1)


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, without the pages of advice that some libraries add."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def suggest(word: str, choices: Iterable[str], likeness: float = 0.6) -> str:
    """Returns a "Did you mean" sentence with the choice closest to `word`, or "" if none is close."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=likeness)
    return f" Did you mean {nearest[0]}?" if nearest else ""
