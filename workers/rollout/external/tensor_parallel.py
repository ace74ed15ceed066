"""The neighbouring workers that share an engine."""

import os
import uuid
from dataclasses import dataclass
from typing import Any, Self

import ray
import torch
import torch.distributed as dist
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from workers.cluster.group import CALLS_AT_ONCE
from workers.cluster.host import WorkerContext
from workers.cluster.ray_defaults import ray_variables
from workers.rollout.external.environment import engine_environment
from workers.rollout.external.server import EngineServer


@dataclass(frozen=True)
class TensorParallelGroup:
    server: Any  # an actor of EngineServer
    size: int
    member: int

    @classmethod
    def form(cls, context: WorkerContext, size: int) -> Self:
        """Splits the ranks into groups of `size`, and starts a server for each. Every rank calls this.

        A group's first member owns the server, which ends when that worker does.
        """
        member = context.rank % size
        first = context.rank - member
        gpus = _from_every_rank(os.environ.get("CUDA_VISIBLE_DEVICES"))[first : first + size]
        server = None
        name = None
        if member == 0:
            on_node = context.devices.first_on_node + first % context.devices.per_node
            name = f"engine-{uuid.uuid4().hex}"
            server = start_server(gpus if context.device.type == "cuda" else [], range(on_node, on_node + size), name)
        name = _from_every_rank(name)[first]
        return cls(server or ray.get_actor(name), size, member)


def start_server(gpus: list[str], ranks: range, name: str | None = None) -> Any:
    """Starts an `EngineServer` on this node. It reserves no resources, since the workers already hold the GPUs."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(runtime_env={"env_vars": ray_variables()})(EngineServer)
    options = actor.options(name=name, num_cpus=0, max_concurrency=CALLS_AT_ONCE, scheduling_strategy=here)
    return options.remote(len(ranks), engine_environment(gpus, ranks, torch.get_num_threads()))


def _from_every_rank(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
