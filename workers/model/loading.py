"""Opens a transformers model without copying its weights, and prepares its layers."""

import hashlib
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedModel,
)
from transformers.utils import logging

from rlcore.errors import UserError, first_line
from rlcore.pretrained import open_config
from rlcore.settings.schema.roles import WeightsSettings
from workers.model.vision import language_model_class, remove_vision, vision_modules, vision_parameters


def open_model(
    settings: WeightsSettings, key: str = "actor_rollout_ref.model.path", with_vision: bool = False
) -> PreTrainedModel:
    """Loads a causal language model on the CPU, in eval mode, which turns every kind of dropout off.

    Its weights keep the type they are stored in, so they stay mapped from the files: the workers of a node
    share one copy, and each converts only what it keeps. A vision-language model has its vision tower only
    `with_vision`.
    """
    return _open(settings, key, "causal language model", with_vision=with_vision)[0]


def open_classifier(settings: WeightsSettings) -> PreTrainedModel:
    model, _ = _open(settings, "reward.reward_model.model_path", "classifier", AutoModelForSequenceClassification)
    model.config.get_text_config().use_cache = False  # or a decoder would keep every layer's keys
    return model


def open_critic(settings: WeightsSettings, with_vision: bool = False) -> tuple[PreTrainedModel, nn.Linear]:
    """Loads a language model, and the value layer that will replace its output layer.

    That is the `score` layer of a reward model or an earlier critic, if the files have one, and zero otherwise.
    """
    key = "critic.model.path"
    kind = "causal language model, or a classifier made from one"
    model, unused = _open(settings, key, kind, may_lack=("lm_head.weight",), with_vision=with_vision)
    if "score.weight" in unused:
        auto_class = AutoModelForTokenClassification if "score.bias" in unused else AutoModelForSequenceClassification
        layer = _open(settings, key, kind, auto_class)[0].score
        if layer.out_features == 1:
            return model, layer
    layer = nn.Linear(model.get_output_embeddings().in_features, 1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return model, layer


def _open(
    settings: WeightsSettings,
    key: str,
    kind: str,
    auto_class: Any = None,
    may_lack: tuple[str, ...] = (),
    with_vision: bool = False,
) -> tuple[PreTrainedModel, set[str]]:
    """Loads a model, by default as a language model. Also returns the names of the stored tensors that it skipped."""
    logging.disable_progress_bar()
    config = open_config(settings, key)
    auto_class = auto_class or language_model_class(config)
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
    if not with_vision:
        remove_vision(model)
    needed = {name for name in model.state_dict() if not name.endswith(may_lack)}
    if missing := sorted(needed.intersection(report["missing_keys"])):
        raise UserError(
            f"{settings.path} lacks {len(missing)} of its model's weights, such as {missing[0]}.\n"
            f"{key} must hold a complete {kind}."
        )
    return model.eval(), set(report["unexpected_keys"])


def fingerprint(model: PreTrainedModel) -> str:
    """Identifies an unsharded model, apart from any vision tower. The file layout does not affect it."""
    in_tower = set(map(id, vision_parameters(model)))
    return _hash_sample(parameter for parameter in model.parameters() if id(parameter) not in in_tower)


def tower_fingerprint(model: PreTrainedModel) -> str:
    return _hash_sample(vision_parameters(model))


def _hash_sample(parameters: Iterable[nn.Parameter]) -> str:
    """Hashes the shapes and a sample of the values."""
    digest = hashlib.sha256()
    for parameter in parameters:
        values = parameter.detach().flatten()
        digest.update(str(list(parameter.shape)).encode())
        digest.update(values[:: max(len(values) // 61, 1)].float().cpu().contiguous().numpy().tobytes())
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
    return next((max(sizes) for name in names if (sizes := config_sizes(config, name))), 0)


def config_sizes(config: Any, name: str) -> set[int]:
    """The positive values that the layers of a text config have for one entry."""
    per_layer = getattr(config, "per_layer_attributes", None) or ()
    values = (getattr(each, name, None) for each in (config.per_layer_config if name in per_layer else [config]))
    return {value for value in values if isinstance(value, int) and value > 0}


def longrope_limit(model: PreTrainedModel) -> int | None:
    """The length beyond which LongRoPE gives a whole pass other rotary frequencies, or None without LongRoPE."""
    rope = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Finds the transformer layers of the language model."""
    in_tower = {module for part in vision_modules(model).values() for module in part.modules()}
    return _longest_stack(module for module in model.modules() if module not in in_tower)


def vision_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Finds the transformer layers of the vision tower, if the model has kept one."""
    return _longest_stack(module for part in vision_modules(model).values() for module in part.modules())


def _longest_stack(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The members of the module list with the most parameters."""
    lists = [module for module in modules if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))
