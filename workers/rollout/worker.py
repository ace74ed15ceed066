"""A worker that only samples."""

import asyncio
from collections.abc import AsyncIterator

from rlcore.settings.schema import WorkerSettings
from rlcore.types import Completion, Request
from workers.cluster.dispatch import by_count, dispatch
from workers.cluster.host import WorkerContext
from workers.memory import DeviceMemory
from workers.model.loading import open_model
from workers.rollout.interface import RolloutEngine
from workers.rollout.native.build import build_native_engine


class RolloutWorker:
    """Its engine starts asleep, with the weights of the model's files."""

    def __init__(self, context: WorkerContext, settings: WorkerSettings, longest_sequence: int) -> None:
        self._memory = DeviceMemory(context.device, context.devices.per_node)
        engine, self._architecture = build_native_engine(
            open_model(settings.model),
            settings.rollout,
            longest_sequence,
            self._memory,
            context.device_thread,
        )
        self.engine: RolloutEngine = engine

    @dispatch()
    async def describe(self) -> list[str]:
        """What was decided on the device, for the user to read."""
        return [*self._choices(), *self._architecture.notes, *self.engine.notes]

    @dispatch()
    async def wake(self) -> None:
        await self.engine.wake()

    @dispatch(split=by_count)
    async def generate(self, requests: list[Request]) -> AsyncIterator[list[Completion]]:
        """Yields completions as they finish. The requests reach the engine together, so its batches repeat."""
        finished: asyncio.Queue[asyncio.Future[Completion]] = asyncio.Queue()
        tasks = [asyncio.ensure_future(self.engine.generate(request)) for request in requests]
        for task in tasks:
            task.add_done_callback(finished.put_nowait)
        left = len(tasks)
        while left:
            ready = [await finished.get(), *(finished.get_nowait() for _ in range(finished.qsize()))]
            left -= len(ready)
            yield [task.result() for task in ready]

    def _choices(self) -> list[str]:
        return [f"Sampling in {str(self.engine.dtype).removeprefix('torch.')}."]
