"""A worker group: one worker on each device of a pool, called as one object."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import ray
from ray.exceptions import RayError

from rlcore.spans import Span
from workers.cluster.allocator import allocator_variables
from workers.cluster.causes import first_cause, is_collective_failure
from workers.cluster.dispatch import Dispatch
from workers.cluster.host import Host
from workers.cluster.parallel import ParallelDims
from workers.cluster.pool import ResourcePool
from workers.cluster.ray_defaults import ray_variables
from workers.cluster.watchdog import StreamWatchdog, Watchdog

# Far above any real load, so that a control call never queues behind requests.
CALLS_AT_ONCE = 100_000
_POLL_SECONDS = 1
_CAUSE_SECONDS = 5  # to wait for the error that explains a failed collective


class WorkerGroup:
    """Calls a method on all workers, and waits for every rank, so only one collective call runs at a time.

    A death or a hang raises `WorkersLost`, after which the group cannot be used again.
    """

    def __init__(
        self,
        pool: ResourcePool,
        build_worker: Callable[..., Any],
        *arguments: Any,
        timeout_seconds: float = 600,
    ) -> None:
        """Calls `build_worker(context, *arguments)` on every device. The group releases the pool."""
        self._pool = pool
        self.devices = pool.devices
        variables = allocator_variables(pool.devices.kind) | ray_variables()
        host: Any = ray.remote(runtime_env={"env_vars": variables})(Host)
        self._hosts = [
            host.options(max_concurrency=CALLS_AT_ONCE, **pool.actor_options(rank)).remote()
            for rank in range(pool.devices.workers)
        ]
        self._unanswered: list[Any] = []  # the ranks' calls that were still running when another rank's failed
        self._watchdog = Watchdog(self._hosts, timeout_seconds)
        self._stream_watchdog = StreamWatchdog(self._hosts, timeout_seconds)
        try:
            (self.rendezvous,) = self._gather("start", [self._hosts[0].listen.remote()], None)
            shared = (pool.devices, self.rendezvous, timedelta(seconds=timeout_seconds), build_worker, *arguments)
            starts = [host.start.remote(rank, *shared) for rank, host in enumerate(self._hosts)]
            results = self._gather("start", starts, self._watchdog, math.inf)  # no limit: a model may be downloading
            self.parallel: ParallelDims = results[0]  # the workers' memory plan decides it
        except BaseException:
            self.close()
            raise

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method marked with `@dispatch` on every worker."""
        references = self._send(method, arguments)
        # The watchdog times each model's calls apart, since the first of each may have to compile.
        name = " ".join([method.__name__, *(argument for argument in arguments if isinstance(argument, str))])
        results = self._gather(name, references, self._watchdog)
        return _dispatch_of(method).join(results)

    def call_aside(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Like `call`, but from a background thread. The method must use a process group of its own."""
        results = self._gather(method.__name__, self._send(method, arguments), None)
        return _dispatch_of(method).join(results)

    async def stream(
        self,
        method: Callable[..., AsyncIterator[Any]],
        items: list[Any],
        ranks: Sequence[int] | None = None,
        least_seconds: float = 0,
        is_due: Callable[[], bool] = lambda: True,
    ) -> AsyncIterator[Any]:
        """Yields what an async generator yields on any worker, as it comes. It may overlap any other call.

        `ranks` has the worker for each of `items`, in place of the method's own split. One with no items is not called.
        The watchdog allows at least `least_seconds` of silence, and counts it only while `is_due()` is true.
        """
        name = method.__name__
        streams = {
            rank: self._hosts[rank].stream.remote(method.__qualname__, share)
            for rank, share in enumerate(self._shares(method, items, ranks))
            if share
        }
        waiting = {asyncio.ensure_future(anext(stream, None)): rank for rank, stream in streams.items()}
        try:
            with self._stream_watchdog.watching(name, least_seconds):
                while waiting:
                    arrived, _ = await asyncio.wait(waiting, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
                    if not arrived:
                        self._stream_watchdog.check(is_due())
                    for arrival in arrived:
                        rank = waiting.pop(arrival)
                        try:
                            reference = arrival.result()
                            if reference is None:
                                continue
                            item = await reference
                        except RayError as error:
                            raise first_cause(name, {rank: error}) from error
                        self._stream_watchdog.progress()
                        waiting[asyncio.ensure_future(anext(streams[rank], None))] = rank
                        yield item
        finally:
            for arrival in waiting:
                arrival.cancel()

    def is_idle(self) -> bool:
        """Whether every rank has left the last call that failed. One may wait in a collective for the failed rank."""
        _, self._unanswered = ray.wait(self._unanswered, num_returns=len(self._unanswered), timeout=_CAUSE_SECONDS)
        return not self._unanswered

    def start_trace(self, operators: Path | None) -> None:
        self._gather("start_trace", [host.start_trace.remote(operators) for host in self._hosts], self._watchdog)

    def stop_trace(self) -> list[list[Span]]:
        """Stops tracing, and returns each rank's calls since `start_trace`."""
        return self._gather("stop_trace", [host.stop_trace.remote() for host in self._hosts], self._watchdog)

    def close(self) -> None:
        for host in self._hosts:
            ray.kill(host)
        self._pool.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
        shares = _dispatch_of(method).arguments_of_ranks(arguments, self.parallel)
        return [host.call.remote(method.__qualname__, *share) for host, share in zip(self._hosts, shares, strict=True)]

    def _shares(self, method: Callable[..., Any], items: list[Any], ranks: Sequence[int] | None) -> list[list[Any]]:
        """Each rank's items of a stream."""
        if ranks is None:
            return [share for (share,) in _dispatch_of(method).arguments_of_ranks((items,), self.parallel)]
        shares: list[list[Any]] = [[] for _ in self._hosts]
        for item, rank in zip(items, ranks, strict=True):
            shares[rank].append(item)
        return shares

    def _gather(
        self, name: str, references: list[Any], watchdog: Watchdog | None, least_seconds: float = 0
    ) -> list[Any]:
        """Waits for every rank's result. Raises at the first root cause, since the other ranks may then hang."""
        results = {}
        errors: dict[int, RayError] = {}
        pending = references
        deadline = math.inf
        if watchdog:
            watchdog.begin()
        while pending and time.monotonic() < deadline:
            ready, pending = ray.wait(pending, timeout=_POLL_SECONDS)
            if not ready and watchdog and not errors:
                watchdog.check(name, least_seconds)
            for reference in ready:
                try:
                    results[reference] = ray.get(reference)
                except RayError as error:
                    errors[references.index(reference)] = error
                    wait_seconds = _CAUSE_SECONDS if is_collective_failure(error) else 0
                    deadline = min(deadline, time.monotonic() + wait_seconds)
        if errors:
            self._unanswered = pending
            raise first_cause(name, errors) from next(iter(errors.values()))
        if watchdog:
            watchdog.progress(name)
        return [results[reference] for reference in references]


def _dispatch_of(method: Any) -> Dispatch:
    if not hasattr(method, "dispatch"):
        raise TypeError(f"{method.__qualname__} is not marked with @dispatch")
    return method.dispatch
