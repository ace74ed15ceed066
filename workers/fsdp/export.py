"""Writes a sharded model as a folder that `from_pretrained` opens."""

from pathlib import Path

import torch.distributed as dist

from rlcore.checkpoint import ADAPTER_CONFIG, MODEL_FILES
from rlcore.errors import writing_files
from workers.fsdp.model import ShardedModel
from workers.model.lora import plain_name
from workers.model.storage.saving import save_config, save_generation_config, save_model
from workers.model.storage.untrained import Untrained


def export(sharded: ShardedModel, untrained: Untrained, folder: Path) -> None:
    """Gathers the full weights in the compute dtype, and saves them. Every rank calls this, and rank 0 writes."""
    model = sharded.model
    is_writer = dist.get_rank() == 0
    state = {}
    for name, value in model.state_dict(keep_vars=True).items():
        saved_name = plain_name(name)
        if saved_name:
            state[saved_name] = value
    parameters = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    # Gathering is a collective, so every rank iterates, though only the writer keeps the tensors.
    gathered = {id(parameters[name]): value.cpu() for name, value in sharded.gather(sharded.compute_type) if is_writer}
    adapter = sharded.adapters.gather(sharded.full_tensor) if sharded.adapters else {}
    if not is_writer:
        return
    # Tied parameters get the same tensor, which transformers then stores once. Buffers are not sharded.
    state = {name: gathered.get(id(value), value) for name, value in state.items()}
    with writing_files(folder):
        if sharded.adapters:  # in a folder of its own, or from_pretrained would add it to the merged weights again
            sharded.adapters.save(adapter, folder / "lora_adapter")
        save_model(model, state, untrained, folder, sharded.compute_type)


def save_model_files(sharded: ShardedModel, untrained: Untrained, checkpoint: Path) -> None:
    """Saves what a checkpoint needs beside its trained weights to be exported. LoRA needs the starting model anyway."""
    folder = checkpoint / MODEL_FILES
    with writing_files(folder):
        save_config(sharded.model, folder, sharded.compute_type)
        save_generation_config(sharded.model, folder)
        if sharded.adapters:
            sharded.adapters.save_config((folder / ADAPTER_CONFIG).parent)
        else:
            untrained.save_in_checkpoint(checkpoint)
