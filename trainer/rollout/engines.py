"""The driver's view of the rollout engines."""

import time
from collections.abc import AsyncIterator
from itertools import chain
from typing import Protocol

from torch import Tensor

from rlcore.batching.batch import Batch
from rlcore.types import Completion, Metrics, Request
from workers.cluster.group import WorkerGroup
from workers.roles.rollout import RolloutWorker
from workers.roles.worker import Worker

_SLOWEST_TOKEN_SECONDS = 0.25  # vLLM and SGLang show no progress until a response is whole


class Engines(Protocol):
    """`generate` and `abort` are for the collector's thread, and the rest for the main one."""

    version: int  # no engine has older weights

    def publish_weights(self, step: int) -> Metrics:
        """Comes after every step. The engines get its weights if they are due. Returns figures of the workers."""

    def wake(self) -> None:
        """Called again and again while the driver waits for samples, and so while the trainer is idle."""

    def sleep(self) -> None:
        """Leaves the trainer's devices to it."""

    def generate(self, groups: list[list[Request]]) -> AsyncIterator[list[Completion]]: ...

    def abort(self, request_ids: list[int]) -> None: ...

    def judge(self, conversations: Batch) -> Tensor:
        """The reward model's scores: [rows]."""


def longest_silence(requests: list[Request]) -> float:
    """In seconds, that a sound engine may keep."""
    return _SLOWEST_TOKEN_SECONDS * max(request.sampling.max_tokens for request in requests)


class ColocatedEngines:
    """`Engines` on the trainer's own devices. They start asleep, and requests wait while they are.

    Waking may cost a weight sync, so it is left until the driver waits for samples.
    """

    def __init__(self, workers: WorkerGroup) -> None:
        self._workers, self._awake, self.version = workers, False, 0
        self._sleeping = Metrics()

    def publish_weights(self, step: int) -> Metrics:
        peaks = self._workers.call(RolloutWorker.start_generating, step)
        self._awake, self.version = True, step
        return peaks | self._sleeping

    def wake(self) -> None:
        if not self._awake:
            self._workers.call(RolloutWorker.wake)
            self._awake = True

    def sleep(self) -> None:
        if self._awake:
            self._awake, start = False, time.perf_counter()
            self._workers.call(RolloutWorker.sleep)
            self._sleeping = {"timing_s/sleep": time.perf_counter() - start}

    def generate(self, groups: list[list[Request]]) -> AsyncIterator[list[Completion]]:
        requests = list(chain(*groups))
        return self._workers.stream(
            RolloutWorker.generate, requests, least_seconds=longest_silence(requests), is_due=lambda: self._awake
        )

    def abort(self, request_ids: list[int]) -> None:
        self._workers.call(RolloutWorker.abort, request_ids)

    def judge(self, conversations: Batch) -> Tensor:
        self.sleep()
        return self._workers.call(Worker.judge, conversations)
