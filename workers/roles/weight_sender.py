"""The part of a training worker that broadcasts the actor's weights to engines on other devices."""

from itertools import chain

from rlcore.errors import first_line
from rlcore.types import Metrics
from workers.cluster import heartbeat
from workers.cluster.dispatch import dispatch, largest, merge
from workers.fsdp.model import ShardedModel
from workers.model.loading import compute_type
from workers.roles.planned_device import PlannedDevice
from workers.weight_sync.buckets import in_buckets
from workers.weight_sync.group import WeightSyncAddress, WeightSyncGroup, messages_for

Sent = tuple[Metrics, dict[str, str]]  # peak memory metrics, and the error of each failed weight sync group by name


def _join(results: list[Sent]) -> Sent:
    return largest([peaks for peaks, _ in results]), merge([errors for _, errors in results])


class WeightSender:
    def __init__(self, device: PlannedDevice, actor: ShardedModel) -> None:
        self._device = device
        self._actor = actor
        self._sync_groups: dict[int, tuple[WeightSyncAddress, WeightSyncGroup]] = {}  # by the engine's number

    @dispatch(join=_join)
    def send_weights(self, engines: dict[int, WeightSyncAddress], version: int) -> Sent:
        """Broadcasts the actor's weights to `engines`, and reports those that could not be reached.

        Every rank gathers the full tensors of each bucket, so the engines are divided among the ranks.
        """
        context = self._device.context
        self._device.peaks.enter("update_weights")
        self._device.seed(version)
        own_engines = {n: address for n, address in engines.items() if n % context.devices.workers == context.rank}
        weights = self._actor.gather(compute_type(self._device.roles.policy.rollout.dtype, context.device))
        errors: dict[str, str] = {}
        for bucket in chain(in_buckets(weights, self._device.bucket_bytes), [[]]):
            heartbeat.beat()
            messages = messages_for(bucket, context.device) if own_engines else []
            for number, address in list(own_engines.items()):
                try:
                    self._sync_group_to(number, address).send(messages)
                except RuntimeError as error:
                    self._sync_groups.pop(number, None)  # a failed group has already closed itself
                    errors[own_engines.pop(number).name] = first_line(error)
        self._device.peaks.enter(None)
        return self._device.peaks.take(), errors

    def _sync_group_to(self, number: int, address: WeightSyncAddress) -> WeightSyncGroup:
        """Returns the weight sync group for an engine. It is created on first use, or if the address has changed."""
        if number in self._sync_groups and self._sync_groups[number][0] != address:
            self._sync_groups.pop(number)[1].close()
        if number not in self._sync_groups:
            # With half the timeout, this rank gives up on a hung engine before the other ranks give up on it.
            timeout = self._device.roles.policy.nccl_timeout / 2
            self._sync_groups[number] = (address, WeightSyncGroup(address, 0, self._device.context.device, timeout))
        return self._sync_groups[number][1]
