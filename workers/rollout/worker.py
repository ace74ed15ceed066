"""A worker that samples, and has the reward model judge the samples."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping

from torch import Tensor

from rlcore.batch import Batch
from rlcore.seeds import derive_seed, seed_globals
from rlcore.types import Completion, Metrics, Request
from workers.cluster.dispatch import by_count, by_tokens, concatenate, dispatch, largest
from workers.cluster.host import WorkerContext
from workers.fsdp.build import build_reward_model
from workers.memory.device import DeviceMemory
from workers.memory.needs import describe_memory, plan_memory
from workers.memory.peaks import Peaks
from workers.memory.plan import MemoryPlan, Part, Turn
from workers.model.lora import open_merged
from workers.roles import Roles
from workers.rollout.build import build_engine
from workers.weights import in_buckets


class RolloutWorker(ABC):
    """A subclass says where the weights come from. Its constructor calls `_plan_memory`, and then `_start_engine`."""

    def __init__(self, context: WorkerContext, roles: Roles) -> None:
        self._roles, self._memory = roles, DeviceMemory(context.device, context.devices.per_node)
        self._device_thread, self._peaks = context.device_thread, Peaks(context.device)
        self._rank = context.rank
        self.engine, self._architecture = build_engine(open_merged(roles.policy.model), roles, context, self._memory)
        self._reward_model = build_reward_model(roles.reward_model, context.device) if roles.reward_model else None
        if self._reward_model:
            self._reward_model.place()
        self._weight_version, self._engine_is_current = 0, False

    @dispatch()
    def describe(self) -> list[tuple[str, str]]:
        """What was decided on the device, as further rows of the plan."""
        notes = [("Note", note) for note in (*self._architecture.notes, *self.engine.notes)]
        return [*self._choices(), ("Memory", describe_memory(self._plan, self._roles, self._memory)), *notes]

    @dispatch(join=largest)
    async def start_generating(self, weight_version: int) -> Metrics:
        """Gives the engine the weights as they are now. Returns the peaks of memory since the last call."""
        self._weight_version, self._engine_is_current = weight_version, False
        seed_globals(derive_seed(self._roles.seed, "worker", weight_version, self._rank))
        await self.wake()
        return self._peaks.take()

    @dispatch()
    async def wake(self) -> None:
        """In this order, so that the trainer's peak and the cache never meet."""
        await self._begin("update_weights")
        if not self._engine_is_current:
            limit = self._roles.policy.rollout.checkpoint_engine.update_weights_bucket_megabytes * 2**20
            await self.engine.load_weights(in_buckets(self._weights(), limit), self._weight_version)
            self._engine_is_current = True
        await self._begin("gen")
        await self.engine.wake()
        await self.engine.resume()

    @dispatch()
    async def sleep(self) -> None:
        await asyncio.wrap_future(self._device_thread.submit(self._peaks.enter, None))
        if self._plan.keeps_cache:
            await self.engine.pause()
        else:
            await self.engine.sleep()
            self._engine_is_current &= self.engine.footprint.keeps_weights

    @dispatch()
    async def abort(self, request_ids: list[int]) -> None:
        await asyncio.gather(*map(self.engine.abort, request_ids))

    @dispatch(split=by_tokens, join=concatenate)
    def judge(self, conversations: Batch) -> Tensor:
        """The reward model's scores: [rows]."""
        assert self._reward_model and self._roles.reward_model
        self._peaks.enter("reward_model")
        return self._reward_model.score(conversations, self._roles.reward_model.forward_max_token_len_per_gpu)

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

    @abstractmethod
    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each parameter whole, in the engine's type."""

    @abstractmethod
    def _choices(self) -> list[tuple[str, str]]: ...

    def _make_room(self) -> None:
        self._memory.release()

    async def _begin(self, phase: str) -> None:
        """One of the engine's phases."""

        def begin() -> None:
            self._peaks.enter(None)
            self._make_room()
            self._peaks.enter(phase)

        await asyncio.wrap_future(self._device_thread.submit(begin))

    def _plan_memory(self, parts: list[Part], turns: Mapping[str, Turn]) -> MemoryPlan:
        self._plan = plan_memory(parts, turns, self.engine.footprint, self._roles, self._memory)
        return self._plan

    def _start_engine(self) -> None:
        self._memory.release()
        self.engine.start(self._plan.cache)
