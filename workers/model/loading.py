"""Opens a transformers model without copying its weights, and prepares its layers."""

import pickle
from collections.abc import Iterable

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

from rlcore.errors import UserError, first_line
from rlcore.pretrained import open_config
from rlcore.settings.schema import ModelSettings


def open_model(settings: ModelSettings) -> PreTrainedModel:
    """The model on the CPU, in eval mode, which turns every kind of dropout off.

    Its weights keep the type they are stored in, so they stay mapped from the files: the workers of a node
    share one copy, and each converts only what it keeps.
    """
    logging.disable_progress_bar()
    config, trust = open_config(settings), settings.trust_remote_code
    config.dtype = None  # "auto" then reads the type from the weights
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            settings.path, config=config, dtype="auto", trust_remote_code=trust, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(
            f"Cannot load the weights of {settings.path}: {first_line(error)}\n"
            "Check actor_rollout_ref.model.path, and that its files are whole."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{settings.path} lacks {len(missing)} of its model's weights, such as {missing[0]}.\n"
            "actor_rollout_ref.model.path must hold a whole causal language model."
        )
    return model.eval()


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
