"""A trained model's part of a checkpoint: its trained weights and Adam's state, by `torch.distributed.checkpoint`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from rlcore.checkpoint import StoredFile, describe_file
from rlcore.errors import UserError, first_line
from workers.fsdp.model import ShardedModel
from workers.fsdp.optimizer import MOMENTS, ShardedOptimizer

State = dict[str, Tensor]  # on the CPU: shards, and whole buffers and step counts
WEIGHTS, OPTIMIZER = "weights/", "optimizer/"


def copy_state(sharded: ShardedModel, optimizer: ShardedOptimizer) -> State:
    """It changes nothing: a parameter that has had no step has no state here either."""
    state = {WEIGHTS + name: sharded.shard_on_cpu(tensor) for name, tensor in _stored(sharded).items()}
    for name, parameter in _trained(sharded).items():
        state |= {f"{OPTIMIZER}{name}/{key}": value for key, value in optimizer.copy_state(parameter).items()}
    return state


def write_state(state: State, folder: Path, group: dist.ProcessGroup) -> dict[str, StoredFile]:
    """Every rank calls this, on any thread. Returns the files of its shards, by their paths in the checkpoint."""
    with _as_user_error(""):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0), process_group=group)
        own = folder.glob(f"__{dist.get_rank()}_*")
        return {f"{folder.name}/{path.name}": describe_file(path) for path in own}


@torch.no_grad()
def load_state(sharded: ShardedModel, optimizer: ShardedOptimizer, folder: Path, group: dist.ProcessGroup) -> None:
    """Each rank reads the parts of its own shards, however they were cut when they were saved."""
    shapes, stored = _shapes(folder), _stored(sharded)
    theirs = {name.removeprefix(WEIGHTS): shape for name, shape in shapes.items() if name.startswith(WEIGHTS)}
    if odd := theirs.items() ^ {(name, tensor.shape) for name, tensor in stored.items()}:
        name, shape = min(odd)
        raise UserError(
            f"{folder} is of another model, or other adapters: only one of them has {name} of shape {list(shape)}.\n"
            "Give the settings that it was saved with, or start afresh with trainer.resume_mode=disable."
        )
    state = {WEIGHTS + name: sharded.shard_on_cpu(tensor) for name, tensor in stored.items()}
    stepped = {name: p for name, p in _trained(sharded).items() if f"{OPTIMIZER}{name}/step" in shapes}
    for name in stepped:
        state |= {f"{OPTIMIZER}{name}/{moment}": state[WEIGHTS + name].clone() for moment in MOMENTS}
        state[f"{OPTIMIZER}{name}/step"] = torch.zeros(())
    with _as_user_error(f"Cannot read {folder}: "):
        dcp.load(state, checkpoint_id=folder, process_group=group)
    sharded.offload.fetch()
    for name, tensor in stored.items():
        tensor.copy_(state.pop(WEIGHTS + name).to(sharded.device))
    optimizer.load_state({p: {k: state[f"{OPTIMIZER}{n}/{k}"] for k in (*MOMENTS, "step")} for n, p in stepped.items()})
    sharded.offload.park()


def read_weights(folder: Path) -> State:
    """Whole, in one process, with no process group."""
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in entries.items()
        if name.startswith(WEIGHTS) and isinstance(entry, TensorStorageMetadata)
    }
    with _as_user_error(f"Cannot read {folder}: "), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(state, checkpoint_id=folder, no_dist=True)
    return {name.removeprefix(WEIGHTS): tensor for name, tensor in state.items()}


def _trained(sharded: ShardedModel) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in sharded.model.named_parameters() if parameter.requires_grad}


def _stored(sharded: ShardedModel) -> dict[str, Tensor]:
    """Under LoRA, the rest stays in the model's own files."""
    persistent = {} if sharded.adapters else sharded.model.state_dict(keep_vars=True)
    return _trained(sharded) | {name: buffer for name, buffer in sharded.model.named_buffers() if name in persistent}


def _shapes(folder: Path) -> dict[str, torch.Size]:
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    return {name: entry.size for name, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}


@contextmanager
def _as_user_error(preface: str) -> Iterator[None]:
    """torch gives every rank each rank's error, inside a BaseException."""
    try:
        yield
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise UserError(preface + first_line(cause.__context__ or cause)) from None
    except OSError as error:
        raise UserError(preface + first_line(error)) from error
