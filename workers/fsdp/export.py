"""Writes a sharded model as a folder that `from_pretrained` opens."""

import shutil
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from transformers import GenerationConfig

from workers.fsdp.model import ShardedModel
from workers.model.lora import plain_name


def export(sharded: ShardedModel, folder: Path) -> None:
    """Every rank calls this, and rank 0 writes. The weights are in the compute type."""
    model, writes = sharded.model, dist.get_rank() == 0
    state = {plain: value for name, value in model.state_dict(keep_vars=True).items() if (plain := plain_name(name))}
    parameters = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    gathered = {id(parameters[name]): value.cpu() for name, value in sharded.gather(sharded.compute_type) if writes}
    adapter = sharded.adapters.gather(sharded.whole) if sharded.adapters else {}
    if not writes:
        return
    # Tied names get one tensor, which transformers then stores once. Buffers are whole already.
    state = {name: gathered.get(id(value), value) for name, value in state.items()}
    # transformers refuses to save generation settings that it loads with a warning; they are passed on as is.
    with mock.patch.object(GenerationConfig, "validate"):
        model.save_pretrained(folder, state_dict=state)
    model.config.dtype = sharded.compute_type  # save_pretrained wrote the master weights' type
    model.config.save_pretrained(folder)
    if sharded.adapters:  # in a folder of its own, or from_pretrained would add it to the merged weights again
        sharded.adapters.save(adapter, folder / "lora_adapter")
    for weights in folder.rglob("*.safetensors"):  # safetensors ignores the umask, and only the owner could read them
        shutil.copymode(folder / "config.json", weights)
