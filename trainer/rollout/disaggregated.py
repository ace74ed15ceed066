"""The engines of a pipelined run. Each is a worker group of its own, so one can die and come back alone."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Container, Sequence
from contextlib import suppress
from itertools import chain

from torch import Tensor

from rlcore.batching.batch import Batch
from rlcore.coded_warning import CodedWarning
from rlcore.errors import EnginesLost, WorkersLost
from rlcore.types import Completion, Request
from trainer.background import in_background
from trainer.rollout.engines import longest_silence
from trainer.rollout.replica import Replica
from trainer.setup.restarts import Restarts
from workers.cluster.group import WorkerGroup
from workers.roles.generator import EngineStatus, Generator, join_statuses
from workers.roles.models import Models
from workers.roles.weight_sender import WeightSender

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_ONE_LOSS_SECONDS = 10  # engines that die this close together likely shared a node, and count as one restart


class DisaggregatedEngines:
    """Engines on GPUs of their own, which never sleep.

    The collector's thread only records that an engine has died, and the main thread restarts it.
    """

    def __init__(
        self,
        trainers: WorkerGroup,
        replicas: Sequence[Replica],
        interval: int,
        validation_steps: Container[int],
        restarts: Restarts,
    ) -> None:
        self._trainers = trainers
        self._replicas = replicas
        self._restarts = restarts
        self._interval = interval
        self._validation_steps = validation_steps
        self.version = self._trainer_version = -interval
        self._last_restart = -math.inf
        self._given_up = set[int]()
        self._replica_of_episode: dict[int, Replica] = {}
        self._replica_of_request: dict[int, Replica] = {}  # for those in flight

    def publish_weights(self, step: int) -> EngineStatus:
        self._trainer_version = step
        if step - self.version < self._interval and step not in self._validation_steps:
            return EngineStatus({})
        self.version = step
        return self._broadcast({number: replica for number, replica in enumerate(self._replicas) if replica.is_up()})

    def wake(self) -> None:
        """Restarts dead engines, and sends the trainer's current weights to those that have come back."""
        self._restart_the_dead()
        restarted = {
            number: replica for number, replica in enumerate(self._replicas) if replica.is_up() and not replica.serves
        }
        if restarted:
            self._broadcast(restarted)

    def sleep(self) -> None:
        """Does nothing, since the trainer does not need these GPUs."""

    async def generate(self, groups: list[list[Request]]) -> AsyncIterator[list[Completion]]:
        results: asyncio.Queue[list[Completion] | asyncio.Future[None]] = asyncio.Queue()
        task = asyncio.ensure_future(self._serve(groups, results.put_nowait))
        task.add_done_callback(results.put_nowait)
        try:
            result = await results.get()
            while isinstance(result, list):
                yield result
                result = await results.get()
            result.result()
        finally:
            task.cancel()

    async def abort(self, request_ids: list[int]) -> None:
        async def abort_on(replica: Replica) -> None:
            held = [request_id for request_id in request_ids if self._replica_of_request.get(request_id) is replica]
            with suppress(WorkersLost):  # `generate` notices it too
                async for _ in replica.workers.stream(Generator.abort, held, is_due=lambda: not replica.receiving):
                    pass

        await asyncio.gather(*map(abort_on, self._serving()))

    def end_episode(self, episode: int) -> None:
        self._replica_of_episode.pop(episode, None)

    def reward_model_scores(self, conversations: Batch) -> Tensor:
        return self._trainers.call(Models.score, conversations, "reward_model")

    def busy_seconds(self) -> float:
        """The time that an engine has had requests, on average."""
        return sum(replica.busy_seconds() for replica in self._replicas) / len(self._replicas)

    def _serving(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.serves]

    async def _serve(self, groups: list[list[Request]], deliver: Callable[[list[Completion]], None]) -> None:
        while not (serving := self._serving()):
            await asyncio.sleep(_POLL_SECONDS)
        shares: dict[Replica, list[list[Request]]] = {}
        for group in groups:
            for replica, requests in self._choose_replicas(group, serving).items():
                shares.setdefault(replica, []).append(requests)
                replica.add_load(len(requests))
        calls = [self._serve_on(replica, replica.workers, share, deliver) for replica, share in shares.items()]
        await asyncio.gather(*calls)

    def _choose_replicas(self, group: list[Request], serving: list[Replica]) -> dict[Replica, list[Request]]:
        """A later turn goes where its episode is, if that engine still serves. The rest go to the least loaded one."""
        least_loaded = min(serving, key=lambda replica: replica.load)
        shares: dict[Replica, list[Request]] = {}
        for request in group:
            replica = least_loaded
            if request.episode is not None:
                if self._replica_of_episode.get(request.episode) not in serving:
                    self._replica_of_episode[request.episode] = least_loaded
                replica = self._replica_of_episode[request.episode]
            shares.setdefault(replica, []).append(request)
        return shares

    async def _serve_on(
        self,
        replica: Replica,
        workers: WorkerGroup,
        groups: list[list[Request]],
        deliver: Callable[[list[Completion]], None],
    ) -> None:
        requests = list(chain(*groups))
        left = {request.id for request in requests}
        self._replica_of_request |= dict.fromkeys(left, replica)
        stream = workers.stream(
            Generator.generate, requests, least_seconds=longest_silence(requests), is_due=lambda: not replica.receiving
        )
        try:
            async for done in stream:
                left -= {completion.request_id for completion in done}
                replica.add_load(-len(done))
                deliver(done)
        except WorkersLost as loss:
            replica.lose(workers, loss)
        finally:
            replica.add_load(-len(left))
            for request in requests:
                del self._replica_of_request[request.id]
        if left:  # resubmitted with the same seeds, to weights that are at least as new
            unfinished = [[request for request in group if request.id in left] for group in groups]
            await self._serve([group for group in unfinished if group], deliver)

    def _restart_the_dead(self) -> None:
        for number, replica in enumerate(self._replicas):
            loss = replica.loss
            if not loss or number in self._given_up:
                continue
            restart: str | None = "In the same restart"
            if time.monotonic() - self._last_restart > _ONE_LOSS_SECONDS or replica.started > self._last_restart:
                restart = self._restarts.take()
                self._last_restart = time.monotonic() if restart else -math.inf
            if restart:
                logger.warning(
                    CodedWarning(
                        "engine_restarted",
                        f"engine {number}: {loss}\n{restart}: that engine alone. The others take its requests.",
                    )
                )
                replica.start()
                continue
            self._given_up.add(number)
            if len(self._given_up) == len(self._replicas):
                raise EnginesLost(f"engine {number}: {loss}")
            logger.warning(
                CodedWarning(
                    "engine_lost",
                    f"engine {number}: {loss}\ntrainer.max_restarts allows no more, so the run goes on without it.",
                )
            )

    def _broadcast(self, replicas: dict[int, Replica]) -> EngineStatus:
        replicas = {number: replica for number, replica in replicas.items() if replica.answers()}
        receipts = [in_background(replica.receive, self._trainer_version) for replica in replicas.values()]
        sync_groups = {number: replica.sync_group for number, replica in replicas.items()}
        peaks, errors = self._trainers.call(WeightSender.send_weights, sync_groups, self._trainer_version)
        for replica in replicas.values():
            if failure := errors.get(replica.sync_group.name):
                replica.lose(replica.workers, WorkersLost(f"the weights did not reach it: {failure}"))
        received = []
        for receipt in receipts:
            with suppress(WorkersLost):  # its replica has noted it
                received.append(receipt.result())
        return join_statuses([EngineStatus(peaks), *received])
