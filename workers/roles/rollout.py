"""The worker that hosts a rollout engine."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator

from torch import Tensor

from rlcore.types import Completion, Metrics, Request
from workers.cluster.dispatch import by_count, dispatch, largest
from workers.cluster.host import WorkerContext
from workers.model.architecture import Architecture
from workers.model.lora import open_merged
from workers.roles.hosted import Roles
from workers.roles.worker import Worker
from workers.rollout.build import build_engine
from workers.weight_sync.buckets import in_buckets

OUT_OF_MEMORY_METRIC = "perf/generation_out_of_memory"


class RolloutWorker(Worker, ABC):
    """Generates responses. A subclass supplies the weights, and calls `_start_engine` at the end of `__init__`."""

    generates = True

    def __init__(self, context: WorkerContext, roles: Roles) -> None:
        super().__init__(context, roles)
        self._device_thread = context.device_thread
        self._weight_version = 0
        self._engine_is_current = False

    @dispatch(join=largest)
    async def start_generating(self, weight_version: int) -> Metrics:
        """Loads the current weights into the engine and wakes it. Returns peak memory metrics since the last call."""
        self._weight_version = weight_version
        self._engine_is_current = False
        self._seed(weight_version)
        await self.wake()
        errors = self.engine.out_of_memory_errors
        metrics = self._peaks.take()
        if errors:
            return metrics | {OUT_OF_MEMORY_METRIC: errors}
        return metrics

    @dispatch()
    async def wake(self) -> None:
        """Updates the engine's weights if they are stale, and then allocates its KV cache and resumes it.

        In this order, the cache is never allocated while the weight update is at its peak of memory.
        """
        await self._begin("update_weights")
        if not self._engine_is_current:
            await self.engine.load_weights(in_buckets(self._weights(), self._bucket_bytes), self._weight_version)
            self._engine_is_current = True
        await self._begin("gen")
        await self.engine.wake()
        await self.engine.resume()

    @dispatch()
    async def sleep(self) -> None:
        """Stops generation, and frees the engine's memory unless the memory plan keeps its KV cache."""
        await asyncio.wrap_future(self._device_thread.submit(self._peaks.enter, None))
        if self.plan.layout.keeps_cache:
            await self.engine.pause()
        else:
            await self.engine.sleep()
            self._engine_is_current &= self.engine.footprint.keeps_weights

    @dispatch()
    async def abort(self, request_ids: list[int]) -> None:
        await asyncio.gather(*map(self.engine.abort, request_ids))

    @dispatch(split=by_count)
    async def generate(self, requests: list[Request]) -> AsyncIterator[list[Completion]]:
        """Yields completions as they finish. All requests are submitted together, so batching is reproducible."""
        finished: asyncio.Queue[asyncio.Future[Completion]] = asyncio.Queue()
        tasks = [asyncio.ensure_future(self.engine.generate(request)) for request in requests]
        for task in tasks:
            task.add_done_callback(finished.put_nowait)
        remaining = len(tasks)
        while remaining:
            ready = [await finished.get(), *(finished.get_nowait() for _ in range(finished.qsize()))]
            remaining -= len(ready)
            yield [task.result() for task in ready]

    @abstractmethod
    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the name and the full tensor of each parameter, in the engine's dtype."""

    def _open_model(self, context: WorkerContext) -> Architecture:
        model = open_merged(self._roles.policy.model)
        keeps_weights = self.plan.layout.keeps_engine_weights or self.plan.layout.keeps_cache
        self.engine, architecture = build_engine(model, self._roles, context, self._memory, keeps_weights)
        return architecture

    def _notes(self) -> list[str]:
        return [*super()._notes(), *self.engine.notes]

    def _make_room(self) -> None:
        """Frees device memory for the engine."""
        self._memory.release()

    async def _begin(self, phase: str) -> None:
        """Frees memory for one of the engine's phases, and starts tracking that phase's peak memory."""

        def begin() -> None:
            self._peaks.enter(None)
            self._make_room()
            self._peaks.enter(phase)

        await asyncio.wrap_future(self._device_thread.submit(begin))

    def _start_engine(self) -> None:
        self._memory.release()
        self.engine.start(self.plan.layout.cache)
