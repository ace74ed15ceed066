"""The native engine's asynchronous side: requests wait on the event loop while the device's thread steps."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import Executor

from rlcore.types import Completion, Metrics, Request
from workers.rollout.interface import Footprint, check_request
from workers.rollout.native.core import EngineCore
from workers.rollout.native.scheduling.sequence import Sequence
from workers.rollout.native.sizing import CacheSizer
from workers.rollout.stop_strings import StopMatchers
from workers.weight_sync.buckets import Bucket


class NativeEngine:
    """A `RolloutEngine`. A control call takes its turn on the device's thread, between two steps."""

    def __init__(
        self,
        core: EngineCore,
        sizer: CacheSizer,
        device_thread: Executor,
        keeps_weights: bool,
        stop_matchers: StopMatchers,
    ) -> None:
        self.core = core
        self._sizer = sizer
        self._stop_matchers = stop_matchers
        self._device_thread = device_thread
        self.dtype = core.model.dtype
        self.notes: list[str] = []
        self.footprint = Footprint(core.weights.nbytes, core.runner.token_bytes, keeps_weights)
        self._cache_bytes = 0
        self._reported_tokens = 0
        self._reported_draft_tokens = 0
        self._arrivals: list[Sequence] = []
        self._results: dict[int, asyncio.Future[Completion]] = {}
        self._stepping: asyncio.Task[None] | None = None
        self._awake = False
        self._paused = False

    @property
    def out_of_memory_errors(self) -> int:
        return self.core.out_of_memory_errors

    def take_metrics(self) -> Metrics:
        scheduler = self.core.scheduler
        tokens = scheduler.recorded_tokens - self._reported_tokens
        accepted = scheduler.accepted_draft_tokens - self._reported_draft_tokens
        self._reported_tokens += tokens
        self._reported_draft_tokens += accepted
        return {"perf/accepted_draft_share": accepted / tokens} if scheduler.has_drafter and tokens else {}

    def start(self, cache_bytes: int) -> None:
        self._cache_bytes = cache_bytes

    async def generate(self, request: Request) -> Completion:
        check_request(request, self._sizer.longest_sequence, self._results)
        if request.images and not self.core.runner.images:
            raise ValueError(f"Request {request.id} has images, and the engine was started without a vision tower.")
        self._arrivals.append(Sequence(request, self._stop_matchers.for_request(request.sampling)))
        result = self._results[request.id] = asyncio.get_running_loop().create_future()
        self._keep_stepping()
        return await result

    async def abort(self, request_id: int) -> None:
        await self._on_device(lambda: self.core.abort(request_id))

    async def pause(self) -> None:
        self._paused = True
        await self._on_device(self.core.finish_step)

    async def resume(self) -> None:
        self._paused = False
        self._keep_stepping()

    async def sleep(self) -> None:
        def free_memory() -> list[Completion]:
            finished = self.core.finish_step()
            self.core.free_cache()
            if not self.footprint.keeps_weights:
                self.core.release_weights()
            self._sizer.memory.release()
            return finished

        self._awake = False
        await self._on_device(free_memory)

    async def wake(self) -> None:
        def make_cache() -> None:
            self.core.weights.check_loaded()
            self.core.allocate_cache(self._sizer.pages(self._cache_bytes))

        if not self._awake:
            await self._on_device(make_cache)
            self._awake = True
            self._keep_stepping()

    async def load_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        await self._on_device(lambda: self.core.load_weights(buckets, version))

    def _keep_stepping(self) -> None:
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.ensure_future(self._step_while_busy())

    async def _step_while_busy(self) -> None:
        try:
            while self._results and self._awake and not self._paused:
                await self._on_device(self.core.step)
        except Exception as error:
            for result in self._results.values():
                if not result.done():
                    result.set_exception(error)
            self._results.clear()
            self._arrivals.clear()

    async def _on_device(self, work: Callable[[], list[Completion] | None]) -> None:
        """Hands over the new requests, runs `work`, and delivers the completions that it returns."""
        arrivals = self._arrivals
        self._arrivals = []

        def run() -> list[Completion]:
            for sequence in arrivals:
                self.core.add(sequence)
            return work() or []

        for completion in await asyncio.wrap_future(self._device_thread.submit(run)):
            result = self._results.pop(completion.request_id, None)
            if result is not None and not result.cancelled():
                result.set_result(completion)
