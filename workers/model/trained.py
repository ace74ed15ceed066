"""Opens a checkpoint's policy as a plain transformers model, in one process."""

import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel

from rlcore.checkpoint import ADAPTER_CONFIG, MODEL_FILES, Checkpoint
from rlcore.errors import UserError
from rlcore.pretrained import open_config
from rlcore.settings.schema.roles import WeightsSettings
from workers.fsdp.state import read_weights
from workers.model.loading import fingerprint, open_model
from workers.model.lora import Adapters, stored_name


def open_trained(checkpoint: Checkpoint, base: WeightsSettings, adapter_folder: Path) -> PreTrainedModel:
    """In float32. Under LoRA it needs the `base` model, and writes the adapter alone to `adapter_folder`."""
    checkpoint = checkpoint.verified()
    files = checkpoint.path / MODEL_FILES
    weights = read_weights(checkpoint.path / "actor")
    if not checkpoint.has_adapters:
        config = open_config(WeightsSettings(path=str(files), trust_remote_code=base.trust_remote_code))
        with torch.device("meta"):
            kind = type(AutoModelForCausalLM.from_config(config, trust_remote_code=base.trust_remote_code))
        transformers.utils.logging.disable_progress_bar()
        generation = GenerationConfig.from_pretrained(files)
        return kind.from_pretrained(
            None, config=config, state_dict=weights, dtype=torch.float32, generation_config=generation
        ).eval()
    model = open_model(base)
    if fingerprint(model) != checkpoint.manifest.identity.models["actor"]:
        raise UserError(f"{base.path} is not the model that the adapters of {checkpoint.path} were trained on.")
    adapter_folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(files / ADAPTER_CONFIG, adapter_folder / "adapter_config.json")
    save_file({stored_name(name): w for name, w in weights.items()}, adapter_folder / "adapter_model.safetensors")
    Adapters(model.float(), base.model_copy(update={"lora_adapter_path": str(adapter_folder)}), seed=0).fold_in()
    return model
