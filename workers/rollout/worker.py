"""A worker that samples, and has the reward model judge the samples."""

import asyncio
from collections.abc import AsyncIterator

from torch import Tensor

from rlcore.batch import Batch
from rlcore.types import Completion, Request
from workers.cluster.dispatch import by_count, by_tokens, concatenate, dispatch
from workers.cluster.host import WorkerContext
from workers.fsdp.build import build_reward_model
from workers.memory import DeviceMemory
from workers.model.loading import open_model
from workers.model.lora import Adapters
from workers.roles import Roles
from workers.rollout.interface import RolloutEngine
from workers.rollout.native.build import build_native_engine


class RolloutWorker:
    """Its engine starts asleep, with the weights of the model's files."""

    def __init__(self, context: WorkerContext, roles: Roles) -> None:
        self._roles, self._memory = roles, DeviceMemory(context.device, context.devices.per_node)
        settings, model = roles.policy, open_model(roles.policy.model)
        if settings.model.lora_adapter_path:
            Adapters(model, settings.model, roles.seed).fold_in()
        engine, self._architecture = build_native_engine(
            model,
            settings.rollout,
            roles.longest_sequence,
            self._memory,
            context.device_thread,
            settings.model.fp32_output_layer,
        )
        self.engine: RolloutEngine = engine
        self._reward_model = build_reward_model(roles.reward_model, context.device) if roles.reward_model else None

    @dispatch()
    async def describe(self) -> list[str]:
        """What was decided on the device, for the user to read."""
        return [*self._choices(), *self._architecture.notes, *self.engine.notes]

    @dispatch()
    async def wake(self) -> None:
        await self.engine.wake()

    @dispatch()
    async def sleep(self) -> None:
        await self.engine.sleep()

    @dispatch()
    async def abort(self, request_ids: list[int]) -> None:
        await asyncio.gather(*map(self.engine.abort, request_ids))

    @dispatch(split=by_tokens, join=concatenate)
    def judge(self, conversations: Batch) -> Tensor:
        """The reward model's scores: [rows]."""
        assert self._reward_model and self._roles.reward_model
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

    def _choices(self) -> list[str]:
        return [f"Sampling in {str(self.engine.dtype).removeprefix('torch.')}."]
