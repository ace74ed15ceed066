"""A worker group: one worker on each device of a pool, called as one object."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

import ray
from ray.exceptions import RayTaskError

from rlcore.errors import UserError
from workers.cluster.dispatch import Dispatch
from workers.cluster.host import Host
from workers.cluster.pool import ResourcePool

# Far above any real load, so that a control call never queues behind requests.
CALLS_AT_ONCE = 100_000


class WorkerGroup:
    """`call` returns only when every rank has, so a group has one collective call in flight."""

    def __init__(self, pool: ResourcePool, worker_class: type, *arguments: Any, timeout_seconds: float = 600) -> None:
        """Builds `worker_class(context, *arguments)` on every device. The group releases the pool."""
        self._pool, self.devices = pool, pool.devices
        host: Any = ray.remote(Host)
        self._hosts = [
            host.options(max_concurrency=CALLS_AT_ONCE, **pool.actor_options(rank)).remote()
            for rank in range(pool.devices.workers)
        ]
        try:
            (meeting_point,) = _gather([self._hosts[0].listen.remote()])
            shared = (
                pool.devices,
                meeting_point,
                timedelta(seconds=timeout_seconds),
                worker_class,
                *arguments,
            )
            _gather([host.start.remote(rank, *shared) for rank, host in enumerate(self._hosts)])
        except BaseException:
            self.close()
            raise

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method marked with `@dispatch` on every worker."""
        return _dispatch_of(method).join(_gather(self._send("call", method, arguments)))

    async def stream(self, method: Callable[..., AsyncIterator[Any]], *arguments: Any) -> AsyncIterator[Any]:
        """Yields what an async generator yields on any worker, as it comes."""
        streams = self._send("stream", method, arguments)
        waiting = {asyncio.ensure_future(anext(stream, None)): stream for stream in streams}
        try:
            while waiting:
                arrived, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                for arrival in arrived:
                    stream = waiting.pop(arrival)
                    if (reference := arrival.result()) is not None:
                        with _user_errors_unwrapped():
                            item = await reference
                        waiting[asyncio.ensure_future(anext(stream, None))] = stream
                        yield item
        finally:
            for arrival in waiting:
                arrival.cancel()

    def close(self) -> None:
        for host in self._hosts:
            ray.kill(host)
        self._pool.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, entry: str, method: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
        shares = _dispatch_of(method).split(arguments, len(self._hosts))
        return [
            getattr(host, entry).remote(method.__name__, *share)
            for host, share in zip(self._hosts, shares, strict=True)
        ]


def _dispatch_of(method: Any) -> Dispatch:
    if not hasattr(method, "dispatch"):
        raise TypeError(f"{method.__qualname__} is not marked with @dispatch")
    return method.dispatch


def _gather(references: list[Any]) -> list[Any]:
    """Raises the first error to arrive, since the other ranks may wait for the failed one for ever."""
    results, pending = {}, references
    with _user_errors_unwrapped():
        while pending:
            (ready,), pending = ray.wait(pending)
            results[ready] = ray.get(ready)
    return [results[reference] for reference in references]


@contextmanager
def _user_errors_unwrapped() -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise UserError(str(error.cause)) from error
        raise
