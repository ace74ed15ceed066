"""Builds a role's model from its `config.json` alone. The parameters have shapes and no memory."""

from typing import Any, Literal

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from rlcore.errors import UserError, first_line
from rlcore.pretrained import open_config
from rlcore.settings.schema.reward import RewardModelSettings
from rlcore.settings.schema.roles import WeightsSettings
from workers.model.lora import add_empty_adapters
from workers.model.vision import freeze_vision, language_model_class, remove_vision

Vision = Literal["removed", "frozen", "trained"]  # what becomes of a vision tower. LoRA freezes one in any case


def empty_policy(
    settings: WeightsSettings, key: str = "actor_rollout_ref.model.path", vision: Vision = "removed"
) -> PreTrainedModel:
    model = _build(settings, key, vision=vision)
    if settings.uses_lora:
        add_empty_adapters(model, settings)
    return model


def empty_critic(settings: WeightsSettings, vision: Vision = "removed") -> PreTrainedModel:
    model = _build(settings, "critic.model.path", vision=vision)
    value_layer = nn.Linear(model.get_input_embeddings().weight.shape[1], 1, device="meta")
    model.set_output_embeddings(value_layer)
    if settings.uses_lora:
        add_empty_adapters(model, settings)
    value_layer.requires_grad_()
    return model


def empty_reward_model(settings: RewardModelSettings) -> PreTrainedModel:
    weights = WeightsSettings(path=settings.model_path, trust_remote_code=settings.trust_remote_code)
    return _build(weights, "reward.reward_model.model_path", AutoModelForSequenceClassification).requires_grad_(False)


def _build(settings: WeightsSettings, key: str, auto_class: Any = None, vision: Vision = "removed") -> PreTrainedModel:
    config = open_config(settings, key)
    auto_class = auto_class or language_model_class(config)
    try:
        with torch.device("meta"):
            dtype = config.dtype or torch.bfloat16  # as the weights are stored
            model = auto_class.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)
    except Exception as error:  # model code can raise any error on a config
        raise UserError(
            f"Cannot build a model from the config of {settings.path}: {first_line(error)}\nCheck {key}."
        ) from error
    if vision == "removed":
        remove_vision(model)
    elif vision == "frozen":
        freeze_vision(model)
    if not any(isinstance(module, nn.ModuleList) and len(module) for module in model.modules()):
        raise UserError(f"The config of {settings.path} describes a model with no list of layers. Check {key}.")
    return model
