"""The driver's view of the rollout engines."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from typing import Protocol

from torch import Tensor

from rlcore.batching.batch import Batch
from rlcore.errors import WorkersLost
from rlcore.types import Completion, Metrics, Request
from workers.cluster.dispatch import by_count
from workers.cluster.group import WorkerGroup
from workers.roles.generator import EngineStatus, Generator
from workers.roles.models import Models

_SLOWEST_TOKEN_SECONDS = 0.25  # vLLM and SGLang show no progress until a response is complete


class Engines(Protocol):
    """The driver's interface to the engines.

    The collector's thread calls `generate`, `abort` and `end_episode`, the main thread the rest.
    """

    version: int  # the step of the oldest weights that any engine has

    def publish_weights(self, step: int) -> EngineStatus:
        """Called after every step. Sends the weights if a sync is due, and reports on the workers."""

    def wake(self) -> None:
        """Called repeatedly while the driver waits for samples, which is when the trainer is idle."""

    def sleep(self) -> None:
        """Frees the GPUs for the trainer, if the engines share them."""

    def generate(self, groups: list[list[Request]]) -> AsyncIterator[list[Completion]]:
        """Yields completions as they finish. Calls may overlap, and they wait out a sleep or a weight sync.

        A request goes to the engine that served its episode before, if that one is still there.
        """

    async def abort(self, request_ids: list[int]) -> None:
        """Makes `generate` yield these requests' tokens so far. One that has not reached its engine is missed."""

    def end_episode(self, episode: int) -> None:
        """Forgets which engine served `episode`."""

    def reward_model_scores(self, conversations: Batch) -> Tensor:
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
        self._splits = count()
        self._rank_of_episode: dict[int, int] = {}
        self._rank_of_request: dict[int, int] = {}  # for those in flight

    def publish_weights(self, step: int) -> EngineStatus:
        self._awake = False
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

    async def generate(self, groups: list[list[Request]]) -> AsyncIterator[list[Completion]]:
        requests = list(chain(*groups))
        ranks = self._choose_ranks(requests)
        self._rank_of_request |= ranks
        stream = self._workers.stream(
            Generator.generate,
            requests,
            ranks=[ranks[request.id] for request in requests],
            least_seconds=longest_silence(requests),
            is_due=lambda: self._awake,
        )
        try:
            async for completions in stream:
                yield completions
        finally:
            for request in requests:
                del self._rank_of_request[request.id]

    async def abort(self, request_ids: list[int]) -> None:
        sent = [request_id for request_id in request_ids if request_id in self._rank_of_request]
        ranks = [self._rank_of_request[request_id] for request_id in sent]
        with suppress(WorkersLost):  # `generate` raises it too
            async for _ in self._workers.stream(Generator.abort, sent, ranks=ranks, is_due=lambda: self._awake):
                pass

    def end_episode(self, episode: int) -> None:
        self._rank_of_episode.pop(episode, None)

    def reward_model_scores(self, conversations: Batch) -> Tensor:
        self.sleep()
        return self._workers.call(Models.score, conversations, "reward_model")

    def _choose_ranks(self, requests: list[Request]) -> dict[int, int]:
        """Returns the rank of each request, by its id. First turns are split evenly, with neighbours together."""
        ranks: dict[int, int] = {}
        first_turns = [request for request in requests if request.episode not in self._rank_of_episode]
        if first_turns:
            workers = self._workers.devices.workers
            # Ranks take turns with the larger shares, or many small calls would all go to the same ones.
            offset = next(self._splits)
            for number, (share,) in enumerate(by_count((first_turns,), workers)):
                ranks |= {request.id: (number + offset) % workers for request in share}
        for request in requests:
            if request.episode is not None:
                if request.episode not in self._rank_of_episode:
                    self._rank_of_episode[request.episode] = ranks[request.id]
                ranks[request.id] = self._rank_of_episode[request.episode]
        return ranks
