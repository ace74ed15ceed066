"""Opens a transformers model without copying its weights, prepares its layers, and saves it."""

import copy
import hashlib
import pickle
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.utils import logging

from rlcore.errors import UserError, first_line
from rlcore.pretrained import open_config
from rlcore.settings.schema.roles import WeightsSettings


def open_model(settings: WeightsSettings, key: str = "actor_rollout_ref.model.path") -> PreTrainedModel:
    """Loads a causal language model on the CPU, in eval mode, which turns every kind of dropout off.

    Its weights keep the type they are stored in, so they stay mapped from the files: the workers of a node
    share one copy, and each converts only what it keeps.
    """
    return _open(AutoModelForCausalLM, settings, key, "causal language model")[0]


def open_classifier(settings: WeightsSettings) -> PreTrainedModel:
    model, _ = _open(AutoModelForSequenceClassification, settings, "reward.reward_model.model_path", "classifier")
    model.config.get_text_config().use_cache = False  # or a decoder would keep every layer's keys
    return model


def open_critic(settings: WeightsSettings) -> tuple[PreTrainedModel, nn.Linear]:
    """Loads a language model, and the value layer that will replace its output layer.

    That is the `score` layer of a reward model or an earlier critic, if the files have one, and zero otherwise.
    """
    key = "critic.model.path"
    kind = "causal language model, or a classifier made from one"
    model, unused = _open(AutoModelForCausalLM, settings, key, kind, may_lack=["lm_head.weight"])
    if "score.weight" in unused:
        auto_class = AutoModelForTokenClassification if "score.bias" in unused else AutoModelForSequenceClassification
        layer = _open(auto_class, settings, key, kind)[0].score
        if layer.out_features == 1:
            return model, layer
    layer = nn.Linear(model.get_output_embeddings().in_features, 1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return model, layer


def _open(
    auto_class: Any, settings: WeightsSettings, key: str, kind: str, may_lack: Collection[str] = ()
) -> tuple[PreTrainedModel, set[str]]:
    """Loads a model. Also returns the names of the stored tensors that the model does not use."""
    logging.disable_progress_bar()
    config = open_config(settings, key)
    config.dtype = None  # "auto" then reads the type from the weights
    try:
        model, report = auto_class.from_pretrained(
            settings.path,
            config=config,
            dtype="auto",
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(
            f"Cannot load the weights of {settings.path}: {first_line(error)}\n"
            f"Check {key}, and that its files are complete."
        ) from error
    if missing := sorted(set(report["missing_keys"]) - set(may_lack)):
        raise UserError(
            f"{settings.path} lacks {len(missing)} of its model's weights, such as {missing[0]}.\n"
            f"{key} must hold a complete {kind}."
        )
    return model.eval(), set(report["unexpected_keys"])


def save_model(model: PreTrainedModel, state: dict[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
    """Writes a folder for `from_pretrained`. `state` holds full tensors, with the parameters in `dtype`."""
    model.generation_config = _unvalidated(model.generation_config)
    model.save_pretrained(folder, state_dict=state)
    save_config(model, folder, dtype)  # save_pretrained wrote the type of the model's own weights
    for weights in folder.rglob("*.safetensors"):  # safetensors ignores the umask, and only the owner could read them
        shutil.copymode(folder / "config.json", weights)


def save_config(model: PreTrainedModel, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__.removeprefix("FSDP")], dtype
    config.save_pretrained(folder)


def save_generation_config(model: PreTrainedModel, folder: Path) -> None:
    _unvalidated(model.generation_config).save_pretrained(folder)


class _UnvalidatedGenerationConfig(GenerationConfig):
    """Generation settings that can always be saved.

    transformers loads some settings with only a warning, such as `top_k` without `do_sample`, and may then refuse
    to save them. rlcore does not sample with these settings, so it passes them on unchanged.
    """

    def validate(self, *_: Any, **__: Any) -> None:
        pass


def _unvalidated(config: GenerationConfig) -> GenerationConfig:
    return _UnvalidatedGenerationConfig.from_dict(config.to_dict())


def fingerprint(model: PreTrainedModel) -> str:
    """Hashes the shapes and a sample of the values of an unsharded model. The file layout does not affect it."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        values = parameter.detach().flatten()
        digest.update(str(list(parameter.shape)).encode())
        digest.update(values[:: max(len(values) // 61, 1)].float().contiguous().numpy().tobytes())
    return digest.hexdigest()


def compute_type(name: str, device: torch.device) -> torch.dtype:
    """The dtype to compute in. A device without native bfloat16 gets float32, since emulation is much slower."""
    return torch.bfloat16 if name == "bfloat16" and has_native_bfloat16(device) else torch.float32


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def convert(parameters: Iterable[nn.Parameter], device: torch.device, dtype: torch.dtype) -> None:
    """Moves and casts parameters. `Module.to` would also round buffers, such as rotary frequencies, to bfloat16."""
    for parameter in parameters:
        parameter.data = parameter.data.to(device, dtype)


def config_size(config: Any, *names: str) -> int:
    """The first of these entries that a text config has, or 0. If it differs between layers, the largest."""
    per_layer = getattr(config, "per_layer_attributes", None) or ()
    for name in names:
        values = (getattr(each, name, None) for each in (config.per_layer_config if name in per_layer else [config]))
        if size := max((value for value in values if isinstance(value, int) and value > 0), default=0):
            return size
    return 0


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Finds the transformer layers, as the members of the module list with the most parameters."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters())))
