"""Writes a sharded model as a folder that `from_pretrained` opens."""

import shutil
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from transformers import GenerationConfig

from workers.fsdp.model import ShardedModel


def export(sharded: ShardedModel, folder: Path) -> None:
    """Every rank calls this, and rank 0 writes. The weights are in the compute type."""
    model, writes = sharded.model, dist.get_rank() == 0
    parameters = dict(model.named_parameters())
    gathered = {id(parameters[name]): whole.cpu() for name, whole in sharded.gather(sharded.compute_type) if writes}
    if not writes:
        return
    # Tied names get one tensor, which transformers then stores once. Buffers are whole already.
    state = {name: gathered.get(id(value), value) for name, value in model.state_dict(keep_vars=True).items()}
    # transformers refuses to save generation settings that it loads with a warning; they are passed on as is.
    with mock.patch.object(GenerationConfig, "validate"):
        model.save_pretrained(folder, state_dict=state)
    model.config.dtype = sharded.compute_type  # save_pretrained wrote the master weights' type
    model.config.save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # safetensors ignores the umask, and only the owner could read them
        shutil.copymode(folder / "config.json", weights)
