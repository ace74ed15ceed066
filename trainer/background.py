"""Background threads of the driver. They are daemon threads, so none of them delays an immediate exit."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")
_CLOSING_SECONDS = 1


def in_background(function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Calls the function in a new thread, and returns a future for its result."""
    result = Future[Result]()

    def work() -> None:
        try:
            result.set_result(function(*arguments))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return result


@contextmanager
def background_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Runs an asyncio event loop in a new thread. Tasks that are still running at the end are cancelled."""
    opened = Future[asyncio.AbstractEventLoop]()
    closing = asyncio.Event()

    async def serve() -> None:
        asyncio.get_running_loop().set_exception_handler(_report_unless_unread)
        opened.set_result(asyncio.get_running_loop())
        await closing.wait()

    ended = in_background(asyncio.run, serve())
    try:
        yield opened.result()
    finally:
        opened.result().call_soon_threadsafe(closing.set)
        wait([ended], _CLOSING_SECONDS)


def _report_unless_unread(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Ignores asyncio's "exception was never retrieved" errors, and reports all others.

    A dead worker fails every in-flight request, and the run has already reported the first failure.
    """
    if not context["message"].endswith("never retrieved"):
        loop.default_exception_handler(context)
