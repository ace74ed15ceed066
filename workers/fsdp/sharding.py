"""Spreads a model over the ranks, a layer at a time."""

from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rlcore.settings.schema.roles import FsdpSettings
from workers.model.loading import convert


def shard_count(settings: FsdpSettings) -> int:
    workers = dist.get_world_size()
    return workers if settings.fsdp_size == -1 else min(settings.fsdp_size, workers)


def reshards_after_forward(settings: FsdpSettings) -> bool:
    return shard_count(settings) > 1 if settings.reshard_after_forward is None else settings.reshard_after_forward


def shard(
    root: nn.Module,
    layers: list[nn.Module],
    settings: FsdpSettings,
    device: torch.device,
    compute_type: torch.dtype,
) -> None:
    """Trained parameters are kept in float32, and the others in `compute_type`.

    A layer is converted just before it is cut up, so no rank holds the whole converted model. What is in no
    layer forms the root's unit, which keeps tied embeddings one parameter.
    """
    mesh, reshard = _mesh(device.type, shard_count(settings)), reshards_after_forward(settings)
    policy = MixedPrecisionPolicy(compute_type, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in [*layers, root]:
        own = [parameter for parameter in module.parameters() if not isinstance(parameter, DTensor)]
        convert((parameter for parameter in own if parameter.requires_grad), device, torch.float32)
        convert((parameter for parameter in own if not parameter.requires_grad), device, compute_type)
        unit = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard and module is not root)
        if mesh.size() > 1:  # a lone rank would make one more copy of the gradient, to divide it by 1
            # The loss is normalised over the whole mini-batch already, so the ranks' gradients add up.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum


@cache
def _mesh(device_type: str, shards: int) -> DeviceMesh:
    replicas = dist.get_world_size() // shards
    if replicas == 1:
        return init_device_mesh(device_type, (shards,), mesh_dim_names=("shard",))
    return init_device_mesh(device_type, (replicas, shards), mesh_dim_names=("replica", "shard"))
