"""Adds up what a node's host memory holds under a given layout."""

from workers.memory.offload import MOST_ROUNDING
from workers.memory.planning.activations import FLOAT32
from workers.memory.planning.host import DRIVER_BYTES, EXTERNAL_ENGINE_BYTES, WORKER_BYTES, HostPlan
from workers.memory.planning.needs import Needs
from workers.memory.planning.plan import Layout
from workers.model.images.cache import CACHE_BYTES

_KEPT_SET_COPIES = 4  # the most at once, in the driver and the workers, during an update


def plan_host(needs: Needs, layout: Layout) -> HostPlan:
    hardware = needs.hardware
    trained = [needs.models[role].memory for role in needs.trained_roles]
    on_node = hardware.workers_per_node + hardware.others_on_node

    image_bytes = CACHE_BYTES if needs.roles.images else 0  # as an estimate, vLLM holds as much as a worker
    processes = DRIVER_BYTES + on_node * (WORKER_BYTES + image_bytes)
    if needs.roles.policy.rollout.name != "native":
        engine_devices = hardware.workers_per_node if needs.engine else hardware.others_on_node
        processes += engine_devices * (EXTERNAL_ENGINE_BYTES + image_bytes)
    if hardware.kind == "cpu":  # there, the device's memory is the host's
        processes += on_node * sum(memory.weights + memory.gradient + memory.optimizer for memory in trained)

    def pinned(*kinds: str) -> int:
        one_worker = sum(part.size for part in layout.offloaded if part.kind in kinds)
        return int(hardware.workers_per_node * one_worker * (1 + MOST_ROUNDING))

    export = 0
    if actor := needs.models.get("actor"):
        # Weights that were rearranged at loading are copied once more, into their stored form.
        export = actor.memory.activations.width * needs.policy.parameters.total + needs.policy.converted_bytes
    return HostPlan(
        processes=processes,
        offloaded=pinned("weights", "optimizer"),
        loading=pinned("weights") + on_node * _private_weights(needs),
        export=export,
        kept_sets=_KEPT_SET_COPIES * needs.roles.kept_set_bytes if trained else 0,
        checkpoint_copy=hardware.workers_per_node * sum(memory.gradient + memory.optimizer for memory in trained),
        checkpoint_piece=hardware.workers_per_node * max((memory.largest_shard for memory in trained), default=0),
        available=hardware.host,
    )


def _private_weights(needs: Needs) -> int:
    """What one worker holds of a model while it loads it, beside what is mapped from files. It loads one at a time."""
    policy = needs.policy
    sizes = [policy.converted_bytes, *(model.memory.shape.converted_bytes for model in needs.models.values())]
    if needs.roles.policy.model.lora_adapter_path:  # merging it overwrites the mapped weights
        sizes.append(2 * policy.plain_parameters)
    if needs.validates_checkpoint:
        sizes.append(FLOAT32 * policy.plain_parameters + policy.converted_bytes)
    return max(sizes)
