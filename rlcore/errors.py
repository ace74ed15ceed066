"""Faults that the user can fix, and how a command reports them."""

import difflib
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rlcore.secrets.redaction import printable


class UserError(Exception):
    """A fault in settings, data or set-up. The message names the cause and the remedy."""


class RunStopped(Exception):
    """The run has gone wrong in a way that more steps would not mend. The message has the evidence."""


class RunFailed(Exception):
    """A fault on a worker. The message has its first cause, so the driver's own traceback would add nothing."""


class WorkersLost(RunFailed):
    """A worker, an engine or a node has died or hangs. New workers may do better."""


class EnginesLost(WorkersLost):
    """A pipelined run has no engine left. Its trainer can still be saved."""


@contextmanager
def writing_files(place: object) -> Iterator[None]:
    """Turns a failed write into the user's to fix. safetensors and tokenizers raise errors of no useful kind."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        raise UserError(f"Cannot write {place}: {first_line(error)}") from error


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Ends the process with the message alone: status 2, 3 for a run that was stopped, or 1 for one that failed.

    Any other error gets its traceback and status 1. What is printed has no secret and no terminal escape.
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
    """What a library's error says, without the pages of advice that some of them add."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def suggest(word: str, choices: Iterable[str], likeness: float = 0.6) -> str:
    """A sentence that names the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=likeness)
    return f" Did you mean {nearest[0]}?" if nearest else ""
