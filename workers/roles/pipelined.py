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

Sent = tuple[Metrics, dict[str, str]]  # the peaks of memory, and each failed link's fault by its name


def _join(results: list[Sent]) -> Sent:
    return largest([peaks for peaks, _ in results]), merge([faults for _, faults in results])


class SendingWorker(TrainingWorker):
    def __init__(self, context: WorkerContext, roles: Roles) -> None:
        super().__init__(context, roles)
        self._sync_groups: dict[int, tuple[WeightSyncAddress, WeightSyncGroup]] = {}  # by the engine's number

    @dispatch(join=_join)
    def send_weights(self, engines: dict[int, WeightSyncAddress], version: int) -> Sent:
        """Every rank has each bucket whole, so the ranks share the engines out."""
        self._peaks.enter("update_weights")
        self._seed(version)
        mine = {n: address for n, address in engines.items() if n % dist.get_world_size() == self._rank}
        weights = self.actor.gather(compute_type(self._roles.policy.rollout.dtype, self._device))
        faults: dict[str, str] = {}
        for bucket in chain(in_buckets(weights, self._bucket_bytes), [[]]):
            heartbeat.beat()
            messages = messages_for(bucket, self._device) if mine else []
            for number, address in list(mine.items()):
                try:
                    self._sync_group_to(number, address).send(messages)
                except RuntimeError as error:
                    self._sync_groups.pop(number, None)  # a link that fails has closed itself
                    faults[mine.pop(number).name] = first_line(error)
        self._peaks.enter(None)
        return self._peaks.take(), faults

    def _sync_group_to(self, number: int, address: WeightSyncAddress) -> WeightSyncGroup:
        if number in self._sync_groups and self._sync_groups[number][0] != address:
            self._sync_groups.pop(number)[1].close()
        if number not in self._sync_groups:
            # It gives up on a hung engine well before those that wait for this rank give up on it.
            self._sync_groups[number] = (
                address,
                WeightSyncGroup(address, 0, self._device, self._roles.policy.nccl_timeout / 2),
            )
        return self._sync_groups[number][1]


class ReceivingWorker(RolloutWorker):
    """Its engine never sleeps. New weights arrive between two tokens, and the requests keep their cache."""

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
