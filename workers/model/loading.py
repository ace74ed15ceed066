"""Opens a transformers model without copying its weights, and prepares its layers."""

import pickle
from collections.abc import Collection, Iterable
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedModel,
)
from transformers.utils import logging

from rlcore.errors import UserError, first_line
from rlcore.pretrained import open_config
from rlcore.settings.schema.roles import WeightsSettings


def open_model(settings: WeightsSettings) -> PreTrainedModel:
    """The model on the CPU, in eval mode, which turns every kind of dropout off.

    Its weights keep the type they are stored in, so they stay mapped from the files: the workers of a node
    share one copy, and each converts only what it keeps.
    """
    return _open(AutoModelForCausalLM, settings, "actor_rollout_ref.model.path", "causal language model")[0]


def open_classifier(settings: WeightsSettings) -> PreTrainedModel:
    model, _ = _open(AutoModelForSequenceClassification, settings, "reward.reward_model.model_path", "classifier")
    model.config.get_text_config().use_cache = False  # or a decoder would keep every layer's keys
    return model


def open_critic(settings: WeightsSettings) -> tuple[PreTrainedModel, nn.Linear]:
    """A language model, and the layer to put in the place of its output layer.

    That is the `score` layer of a reward model or an earlier critic, if the files have one, and zero otherwise.
    """
    key, kind = "critic.model.path", "causal language model, or a classifier made from one"
    model, unused = _open(AutoModelForCausalLM, settings, key, kind, may_lack=["lm_head.weight"])
    if "score.weight" in unused:
        auto_class = AutoModelForTokenClassification if "score.bias" in unused else AutoModelForSequenceClassification
        if (layer := _open(auto_class, settings, key, kind)[0].score).out_features == 1:
            return model, layer
    layer = nn.Linear(model.get_output_embeddings().in_features, 1)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return model, layer


def _open(
    auto_class: Any, settings: WeightsSettings, key: str, kind: str, may_lack: Collection[str] = ()
) -> tuple[PreTrainedModel, set[str]]:
    """With the names of the stored tensors that it has no use for."""
    logging.disable_progress_bar()
    config, trust = open_config(settings, key), settings.trust_remote_code
    config.dtype = None  # "auto" then reads the type from the weights
    try:
        model, report = auto_class.from_pretrained(
            settings.path, config=config, dtype="auto", trust_remote_code=trust, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(
            f"Cannot load the weights of {settings.path}: {first_line(error)}\n"
            f"Check {key}, and that its files are whole."
        ) from error
    if missing := sorted(set(report["missing_keys"]) - set(may_lack)):
        raise UserError(
            f"{settings.path} lacks {len(missing)} of its model's weights, such as {missing[0]}.\n"
            f"{key} must hold a whole {kind}."
        )
    return model.eval(), set(report["unexpected_keys"])


def compute_type(name: str, device: torch.device) -> torch.dtype:
    """Emulated bfloat16 is several times slower than float32, so a device without the real thing gets float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if name == "bfloat16" and native else torch.float32


def convert(parameters: Iterable[nn.Parameter], device: torch.device, dtype: torch.dtype) -> None:
    """Unlike `Module.to`, leaves buffers alone: rotary frequencies must not be rounded to bfloat16."""
    for parameter in parameters:
        parameter.data = parameter.data.to(device, dtype)


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The members of the model's largest module list."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters())))


def compile_layers(model: PreTrainedModel) -> None:
    """Compiles each layer for any token count. Layers of one class share the compiled code."""
    # The actor, the reference and the engine all compile the same functions, each in a few variants.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    for layer in decoder_layers(model):
        layer.forward = torch.compile(layer.forward, dynamic=True)
