"""Opens a checkpoint's policy as a plain transformers model, in one process."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers import GenerationConfig, PreTrainedModel

from rlcore.checkpoint import ADAPTER_CONFIG, MODEL_FILES, Checkpoint
from rlcore.errors import UserError
from rlcore.pretrained import is_vision_language, open_config
from rlcore.settings.schema.roles import WeightsSettings
from workers.fsdp.state import read_weights
from workers.model.loading import fingerprint, open_model
from workers.model.lora import Adapters, stored_name
from workers.model.storage.untrained import Untrained
from workers.model.vision import language_model_class, remove_vision, vision_modules


def open_trained(
    checkpoint: Checkpoint, base: WeightsSettings, adapter_folder: Path, with_vision: bool = False
) -> PreTrainedModel:
    """Loads the policy in float32. LoRA needs the `base` model, and also writes the adapter to `adapter_folder`.

    It has its vision tower if that was trained, or `with_vision`.
    """
    checkpoint = checkpoint.verified()
    files = checkpoint.path / MODEL_FILES
    weights = read_weights(checkpoint.path / "actor")
    if not checkpoint.has_adapters:
        config = open_config(WeightsSettings(path=str(files), trust_remote_code=base.trust_remote_code))
        if getattr(config, "quantization_config", None):
            raise UserError(f"{files} is not what rlcore writes: its model is quantised. Use another checkpoint.")
        # A config.json can name kernels on the hub, which transformers would download and import.
        config._attn_implementation = "eager"
        config._experts_implementation = "eager"
        with torch.device("meta"):
            model_class = type(
                language_model_class(config).from_config(config, trust_remote_code=base.trust_remote_code)
            )
        transformers.utils.logging.disable_progress_bar()
        generation = GenerationConfig.from_pretrained(files)
        untrained = Untrained.of_checkpoint(checkpoint)
        trained_names = set(weights)
        if is_vision_language(config):  # or transformers would report the vision tower as missing, and initialise it
            weights = untrained.tensors | weights
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=torch.float32,
            generation_config=generation,
            output_loading_info=True,
        )
        tower = {name for path, part in vision_modules(model).items() for name, _ in part.named_parameters(path)}
        if with_vision and (not tower or not tower.isdisjoint(report["missing_keys"])):
            raise UserError(f"{checkpoint.path} has no vision tower, so its model cannot be given images.")
        if not with_vision and tower.isdisjoint(trained_names):
            remove_vision(model)
        untrained.restore_names(model)
        return model.eval()
    model = open_model(base, with_vision=with_vision)
    if fingerprint(model) != checkpoint.manifest.identity.models["actor"]:
        raise UserError(f"{base.path} is not the model that the adapters of {checkpoint.path} were trained on.")
    adapter_folder.mkdir(parents=True, exist_ok=True)
    (adapter_folder / "adapter_config.json").write_bytes(_adapter_config(files / ADAPTER_CONFIG))
    save_file({stored_name(name): w for name, w in weights.items()}, adapter_folder / "adapter_model.safetensors")
    adapters = Adapters(model.float(), base.model_copy(update={"lora_adapter_path": str(adapter_folder)}), seed=0)
    if is_vision_language(model.config):  # the checkpoint may have the names of a text-only class
        adapters.save(adapters.gather(torch.Tensor.detach), adapter_folder)
    adapters.fold_in()
    return model


def _adapter_config(path: Path) -> bytes:
    """Returns the file's content. Given a `megatron_config`, peft would import any module that the file names."""
    content = path.read_bytes()
    config = json.loads(content)
    if config.get("peft_type") != "LORA" or config.get("megatron_config") or config.get("auto_mapping"):
        raise UserError(f"{path} is not what rlcore writes: it asks for more than plain LoRA. Use another checkpoint.")
    return content
