"""The two kinds of worker in a pipelined run: those that train and send weights, and those that generate."""

import os
from collections.abc import Iterator
from itertools import chain

import torch.distributed as dist
from torch import Tensor

from rlcore.errors import first_line
from rlcore.types import Metrics
from workers.cluster import heartbeat
from workers.cluster.dispatch import dispatch, largest, merge
from workers.cluster.host import WorkerContext
from workers.model.loading import compute_type
from workers.roles.hosted import Roles
from workers.roles.rollout import RolloutWorker
from workers.roles.training import TrainingWorker
from workers.weight_sync.buckets import in_buckets
from workers.weight_sync.group import WeightSyncAddress, WeightSyncGroup, messages_for

Sent = tuple[Metrics, dict[str, str]]  # peak memory metrics, and the error of each failed weight sync group by name


def _join(results: list[Sent]) -> Sent:
    return largest([peaks for peaks, _ in results]), merge([errors for _, errors in results])


class SendingWorker(TrainingWorker):
    """A training worker that broadcasts the actor's weights to engines on other devices."""

    def __init__(self, context: WorkerContext, roles: Roles) -> None:
        super().__init__(context, roles)
        self._sync_groups: dict[int, tuple[WeightSyncAddress, WeightSyncGroup]] = {}  # by the engine's number

    @dispatch(join=_join)
    def send_weights(self, engines: dict[int, WeightSyncAddress], version: int) -> Sent:
        """Broadcasts the actor's weights to `engines`, and reports those that could not be reached.

        Every rank gathers the full tensors of each bucket, so the engines are divided among the ranks.
        """
        self._peaks.enter("update_weights")
        self._seed(version)
        own_engines = {n: address for n, address in engines.items() if n % dist.get_world_size() == self._rank}
        weights = self.actor.gather(compute_type(self._roles.policy.rollout.dtype, self._device))
        errors: dict[str, str] = {}
        for bucket in chain(in_buckets(weights, self._bucket_bytes), [[]]):
            heartbeat.beat()
            messages = messages_for(bucket, self._device) if own_engines else []
            for number, address in list(own_engines.items()):
                try:
                    self._sync_group_to(number, address).send(messages)
                except RuntimeError as error:
                    self._sync_groups.pop(number, None)  # a failed group has already closed itself
                    errors[own_engines.pop(number).name] = first_line(error)
        self._peaks.enter(None)
        return self._peaks.take(), errors

    def _sync_group_to(self, number: int, address: WeightSyncAddress) -> WeightSyncGroup:
        """Returns the weight sync group for an engine. It is created on first use, or if the address has changed."""
        if number in self._sync_groups and self._sync_groups[number][0] != address:
            self._sync_groups.pop(number)[1].close()
        if number not in self._sync_groups:
            # With half the timeout, this rank gives up on a hung engine before the other ranks give up on it.
            timeout = self._roles.policy.nccl_timeout / 2
            self._sync_groups[number] = (address, WeightSyncGroup(address, 0, self._device, timeout))
        return self._sync_groups[number][1]


class ReceivingWorker(RolloutWorker):
    """A rollout worker that receives its weights from a `SendingWorker`.

    Its engine never sleeps. New weights are loaded between two decode steps, and requests keep their KV cache.
    """

    def __init__(self, context: WorkerContext, roles: Roles) -> None:
        super().__init__(context, roles)
        self._sync_group: WeightSyncGroup | None = None
        self._start_engine()

    @dispatch(join=list)
    async def process_id(self) -> int:
        return os.getpid()

    @dispatch(join=largest)
    async def receive_weights(self, address: WeightSyncAddress, version: int) -> Metrics:
        self._address = address
        return await self.start_generating(version)

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        self._sync_group = self._sync_group or WeightSyncGroup(
            self._address, self._rank + 1, self._device, self._roles.policy.nccl_timeout
        )
        yield from self._sync_group.receive()
