"""Shards a model across the ranks, one FSDP unit at a time."""

import warnings

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from workers.model.loading import convert
from workers.model.units import Units

# An output layer with a bias returns a view. The warning is about that result's gradient, and it has no tokens.
warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPLinear\) returned a view")


def shard(
    root: nn.Module, units: Units, mesh: DeviceMesh, reshards: bool, device: torch.device, compute_type: torch.dtype
) -> None:
    """Applies `fully_shard` to each unit. Trained parameters are stored in float32, and the others in `compute_type`.

    A unit is converted just before it is sharded, so no rank holds the full converted model. With `reshards`, a layer's
    gathered weights are freed after its forward pass, and gathered again for the backward pass.
    """
    policy = MixedPrecisionPolicy(compute_type, reduce_dtype=torch.float32, cast_forward_inputs=False)

    def shard_unit(module: nn.Module, reshard_after_forward: bool) -> FSDPModule:
        own = [parameter for parameter in module.parameters() if not isinstance(parameter, DTensor)]
        convert((parameter for parameter in own if parameter.requires_grad), device, torch.float32)
        convert((parameter for parameter in own if not parameter.requires_grad), device, compute_type)
        unit = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard_after_forward)
        if mesh.size() > 1:  # a lone rank would make one more copy of the gradient, to divide it by 1
            # The loss is normalised over the whole mini-batch already, so the ranks' gradients add up.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
        return unit

    for layer in units.layers:
        unit = shard_unit(layer, reshards)
        # An expert that gets no token on one rank must not shorten that rank's reduce-scatter. torch 2.11 lacks this.
        if hasattr(unit, "set_reduce_scatter_unused_params"):
            unit.set_reduce_scatter_unused_params(True)
    if units.embedding is not None:
        # A plain lookup's gradient does not depend on its weights. That of a subclass may, as with a norm inside it.
        needs_weights = type(units.embedding) is not nn.Embedding
        shard_unit(units.embedding, reshard_after_forward=True).set_unshard_in_backward(needs_weights)
    if units.output_layer is not None:
        # The model calls this layer once, on no tokens, which gathers it. The head then uses the weights directly,
        # a chunk at a time, and FSDP frees them when the gradient reaches the layer's input.
        shard_unit(units.output_layer, reshard_after_forward=False)
    shard_unit(root, reshard_after_forward=False)


def keep_gathered(root: nn.Module, units: Units, keeps: bool, reshards: bool) -> None:
    """With `keeps`, every unit stays gathered from one pass to the next. Without, each is as `shard` left it."""
    assert isinstance(root, FSDPModule)
    root.set_reshard_after_backward(not keeps)
    for unit in (*units.layers, units.embedding):
        if isinstance(unit, FSDPModule):
            frees_after_forward = reshards or unit is units.embedding
            unit.set_reshard_after_forward(frees_after_forward and not keeps, recurse=False)
