"""Tiny models with linear-attention or convolutional layers, whose states remember far back."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.modeling.models import COMMON
from tests.support.modeling.vision_models import make_vision_model

_LINEAR = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}
_SETTINGS = {
    "qwen3_5_text": _LINEAR | {"rope_parameters": _ROPE},
    "qwen3_5_moe_text": _LINEAR | _EXPERTS | {"rope_parameters": _ROPE},
    "qwen3_next": _LINEAR | _EXPERTS,
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True},
}
HYBRIDS = ["qwen3_5", *_SETTINGS]  # the first is Qwen3_5ForConditionalGeneration


def make_hybrid(architecture, seed=0, **overrides):
    if architecture == "qwen3_5":
        model = make_vision_model(architecture, seed, **_LINEAR | overrides)
    else:
        torch.manual_seed(seed)
        config = AutoConfig.for_model(architecture, **COMMON | _SETTINGS[architecture] | overrides)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter) * 0.15)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # As initialised, a state forgets within a few tokens, which would hide a wrong one.
            parameter.data.copy_(torch.linspace(-7, -1, len(parameter)))
    return model.eval()
