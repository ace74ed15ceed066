"""Threads beside the driver's main one. None of them holds up an exit that must be at once."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")
_CLOSING_SECONDS = 1


def in_background(function: Callable[..., Result], *arguments: Any) -> Future[Result]:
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
    """Whatever still runs on it at the end is cancelled."""
    opened, closing = Future[asyncio.AbstractEventLoop](), asyncio.Event()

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
    """One death fails every request that is under way, and the run has told of the first."""
    if not context["message"].endswith("never retrieved"):
        loop.default_exception_handler(context)
