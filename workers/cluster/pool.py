"""A resource pool: the devices of a worker group, reserved all at once."""

from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlcore.errors import UserError
from workers.cluster.devices import Devices

# Workers may outnumber the cores, so a worker reserves only a small fraction of one.
_CPU_SHARE = 1 / 16


class ResourcePool:
    """One placement group with a bundle on each node, so that neighbouring ranks share a node."""

    def __init__(self, devices: Devices, wait_seconds: float) -> None:
        self.devices = devices
        self._gpus = 1 if devices.kind == "cuda" else 0
        bundle = {"CPU": _CPU_SHARE * devices.per_node, "GPU": self._gpus * devices.per_node}
        self._group = placement_group([bundle] * devices.nodes, strategy="STRICT_SPREAD")
        if not self._group.wait(wait_seconds):
            self.release()
            raise UserError(
                f"After {wait_seconds:g} s the cluster had no room for {devices.nodes} node(s) with "
                f"{devices.per_node} {devices.kind} worker(s) each. {_describe_cluster()}\n"
                "Lower trainer.nnodes or trainer.n_gpus_per_node, end the job that holds the devices, "
                "or wait longer with trainer.ray_wait_register_center_timeout."
            )

    def actor_options(self, rank: int) -> dict[str, Any]:
        node = rank // self.devices.per_node
        return {
            "num_cpus": _CPU_SHARE,
            "num_gpus": self._gpus,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, node),
        }

    def release(self) -> None:
        remove_placement_group(self._group)


def _describe_cluster() -> str:
    total = ray.cluster_resources()
    free = ray.available_resources()
    amounts = (f"{total.get(name, 0):g} {name}s ({free.get(name, 0):g} free)" for name in ("GPU", "CPU"))
    return f"It has {sum(node['Alive'] for node in ray.nodes())} node(s) with {' and '.join(amounts)} in all."
