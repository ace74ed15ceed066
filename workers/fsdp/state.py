"""A trained model's part of a checkpoint: its trained weights and Adam's state, by `torch.distributed.checkpoint`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from rlcore.errors import UserError
from workers.fsdp.model import ShardedModel
from workers.fsdp.optimizer import ShardedOptimizer
from workers.fsdp.shard_files import ShardReader
from workers.model.vision import renamed, text_only_renames

WEIGHTS = "weights/"
OPTIMIZER = "optimizer/"


class TrainedState:
    """The tensors that a checkpoint stores for one model, by their names in it. Use it on the device's thread.

    Building it copies and changes nothing. A parameter that has had no step has no optimizer state here either.
    """

    def __init__(self, sharded: ShardedModel, optimizer: ShardedOptimizer) -> None:
        self.tensors: dict[str, Tensor] = {}  # for their shapes and sharding only, since they may be offloaded
        self._copiers: dict[str, Callable[[], Tensor]] = {}
        for name, tensor in _stored(sharded).items():
            self.tensors[WEIGHTS + name] = tensor.detach()
            self._copiers[WEIGHTS + name] = partial(sharded.shard_on_cpu, tensor)
        for name, parameter in _trained(sharded).items():
            for key, tensor in optimizer.adamw.state.get(parameter, {}).items():
                self.tensors[f"{OPTIMIZER}{name}/{key}"] = tensor.detach()
                self._copiers[f"{OPTIMIZER}{name}/{key}"] = partial(optimizer.state_on_cpu, parameter, key)

    @torch.no_grad()
    def copy_shard(self, name: str) -> Tensor:
        """Copies this rank's part of a tensor to the CPU. An offloaded tensor is on the device during the copy only."""
        copy = self._copiers[name]()
        return copy.to_local() if isinstance(copy, DTensor) else copy


def load_state(sharded: ShardedModel, optimizer: ShardedOptimizer, folder: Path) -> None:
    """Reads this rank's shards straight into the model and the optimizer, one tensor at a time."""
    reader = ShardReader(folder)
    stored = _stored(sharded)
    renames = text_only_renames(sharded.model)
    saved_names = {renamed(name, renames): name for name in _weight_names(reader)}
    saved_shapes = {name: reader.entries[WEIGHTS + saved].size for name, saved in saved_names.items()}
    mismatches = saved_shapes.items() ^ {(name, tensor.shape) for name, tensor in stored.items()}
    if mismatches:
        name, shape = min(mismatches)
        raise UserError(
            f"{folder} was saved from another model, or with other adapters: "
            f"only one of them has {name} of shape {list(shape)}.\n"
            "Give the settings that it was saved with, or start afresh with trainer.resume_mode=disable."
        )
    sharded.offloader.onload()
    for name, tensor in stored.items():
        reader.read_into(WEIGHTS + saved_names[name], tensor)
    sharded.offloader.offload()
    for name, parameter in _trained(sharded).items():
        if f"{OPTIMIZER}{saved_names[name]}/step" in reader.entries:
            with optimizer.loading_state(parameter) as state:
                for key, tensor in state.items():
                    reader.read_into(f"{OPTIMIZER}{saved_names[name]}/{key}", tensor)


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Reads the full weights to the CPU, in one process and with no process group."""
    reader = ShardReader(folder)
    weights = {}
    for name in _weight_names(reader):
        entry = reader.entries[WEIGHTS + name]
        weights[name] = torch.empty(entry.size, dtype=entry.properties.dtype)
        reader.read_into(WEIGHTS + name, weights[name])
    return weights


def _weight_names(reader: ShardReader) -> list[str]:
    return [name.removeprefix(WEIGHTS) for name in reader.entries if name.startswith(WEIGHTS)]


def _trained(sharded: ShardedModel) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in sharded.model.named_parameters() if parameter.requires_grad}


def _stored(sharded: ShardedModel) -> dict[str, Tensor]:
    """Returns the trained parameters and persistent buffers by name. With LoRA, no buffers are stored."""
    persistent = {} if sharded.adapters else sharded.model.state_dict(keep_vars=True)
    return _trained(sharded) | {name: buffer for name, buffer in sharded.model.named_buffers() if name in persistent}
