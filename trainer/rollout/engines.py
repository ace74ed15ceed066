"""The driver's view of the rollout engines."""

import time
from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import chain
from typing import Protocol

from torch import Tensor

from rlcore.batching.batch import Batch
from rlcore.types import Completion, Metrics, Request
from workers.cluster.group import WorkerGroup
from workers.roles.generator import EngineStatus, Generator
from workers.roles.models import Models

_SLOWEST_TOKEN_SECONDS = 0.25  # vLLM and SGLang show no progress until a response is complete


class Engines(Protocol):
    """The driver's interface to the engines.

    The collector's thread calls `generate` and `abort`, the main thread the rest.
    """

    version: int  # the step of the oldest weights that any engine has

    def publish_weights(self, step: int) -> EngineStatus:
        """Called after every step. Sends the weights if a sync is due, and reports on the workers."""

    def wake(self) -> None:
        """Called repeatedly while the driver waits for samples, which is when the trainer is idle."""

    def sleep(self) -> None:
        """Frees the GPUs for the trainer, if the engines share them."""

    def generate(self, groups: list[list[Request]]) -> AsyncIterator[list[Completion]]: ...

    def abort(self, request_ids: list[int]) -> None: ...

    def judge(self, conversations: Batch) -> Tensor:
        """Returns the reward model's score for each conversation: [rows]."""


def longest_silence(requests: list[Request]) -> float:
    """Returns how many seconds a healthy engine may take on these requests without showing progress."""
    return _SLOWEST_TOKEN_SECONDS * max(request.sampling.max_tokens for request in requests)


class ColocatedEngines:
    """`Engines` on the trainer's own devices. They start asleep, and requests wait while they are.

    Waking may cost a weight sync, so it is left until the driver waits for samples.
    """

    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers
        self._awake = False
        self.version = 0
        self._sleep_metrics = Metrics()

    def publish_weights(self, step: int) -> EngineStatus:
        status = self._workers.call(Generator.start_generating, step)
        self._awake = True
        self.version = step
        return replace(status, metrics=status.metrics | self._sleep_metrics)

    def wake(self) -> None:
        if not self._awake:
            self._workers.call(Generator.wake)
            self._awake = True

    def sleep(self) -> None:
        if self._awake:
            self._awake = False
            start = time.perf_counter()
            self._workers.call(Generator.sleep)
            self._sleep_metrics = {"timing_s/sleep": time.perf_counter() - start}

    def generate(self, groups: list[list[Request]]) -> AsyncIterator[list[Completion]]:
        requests = list(chain(*groups))
        return self._workers.stream(
            Generator.generate, requests, least_seconds=longest_silence(requests), is_due=lambda: self._awake
        )

    def abort(self, request_ids: list[int]) -> None:
        self._workers.call(Generator.abort, request_ids)

    def judge(self, conversations: Batch) -> Tensor:
        self.sleep()
        return self._workers.call(Models.score, conversations, "reward_model")
