"""The part of a worker that hosts a rollout engine."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from rlcore.types import Completion, Metrics, Request
from workers.cluster.dispatch import by_count, dispatch, largest
from workers.roles.models import Models
from workers.roles.planned_device import PlannedDevice
from workers.roles.weight_sources import WeightSource
from workers.rollout.interface import RolloutEngine
from workers.weight_sync.buckets import in_buckets


@dataclass(frozen=True)
class EngineStatus:
    metrics: Metrics  # such as the peak memory of each phase since the last weight update
    out_of_memory_errors: int = 0  # from which the engine has recovered, since it started


def join_statuses(statuses: list[EngineStatus]) -> EngineStatus:
    """Takes the largest value of each metric, and of the error count."""
    return EngineStatus(
        metrics=largest([status.metrics for status in statuses]),
        out_of_memory_errors=max(status.out_of_memory_errors for status in statuses),
    )


class Generator:
    """Runs an engine on the weights from `weights`. The engine has the device while `models` are offloaded."""

    def __init__(self, device: PlannedDevice, engine: RolloutEngine, weights: WeightSource, models: Models) -> None:
        self.engine = engine
        self.weights = weights
        self._device = device
        self._models = models
        self._device_thread = device.context.device_thread
        self._weight_version = 0
        self._engine_is_current = False
        device.memory.release()
        engine.start(device.plan.layout.cache)

    @dispatch(join=join_statuses)
    async def start_generating(self, weight_version: int) -> EngineStatus:
        """Loads the current weights into the engine and wakes it."""
        self._weight_version = weight_version
        self._engine_is_current = False
        self._device.seed(weight_version)
        await self.wake()
        return EngineStatus(self._device.peaks.take() | self.engine.take_metrics(), self.engine.out_of_memory_errors)

    @dispatch()
    async def wake(self) -> None:
        """Updates the engine's weights if they are stale, and then allocates its KV cache and resumes it.

        In this order, the cache is never allocated while the weight update is at its peak of memory.
        """
        await self._begin("update_weights")
        if not self._engine_is_current:
            buckets = in_buckets(self.weights.read(self.engine.dtype), self._device.bucket_bytes)
            await self.engine.load_weights(buckets, self._weight_version)
            self._engine_is_current = True
        await self._begin("gen")
        await self.engine.wake()
        await self.engine.resume()

    @dispatch()
    async def sleep(self) -> None:
        """Stops generation, and frees the engine's memory unless the memory plan keeps its KV cache."""
        await asyncio.wrap_future(self._device_thread.submit(self._device.peaks.enter, None))
        if self._device.plan.layout.keeps_cache:
            await self.engine.pause()
        else:
            await self.engine.sleep()
            self._engine_is_current &= self.engine.footprint.keeps_weights

    @dispatch()
    async def abort(self, request_ids: list[int]) -> AsyncIterator[None]:
        """Yields once, when the requests have ended. As a stream, it can overlap the driver's other calls."""
        await asyncio.gather(*map(self.engine.abort, request_ids))
        yield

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

    async def _begin(self, phase: str) -> None:
        """Frees memory for one of the engine's phases, and starts tracking that phase's peak memory."""

        def begin() -> None:
            self._device.peaks.enter(None)
            self._models.offload_all_but(None)
            self._device.memory.release()
            self._device.peaks.enter(phase)

        await asyncio.wrap_future(self._device_thread.submit(begin))
