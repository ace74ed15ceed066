"""Measures how fast a device multiplies and copies, and counts what a token of a model costs."""

import time
from collections.abc import Callable
from functools import cache

import torch
from transformers import PreTrainedModel

from rlcore.roofline import ModelCost, Rates
from workers.model.loading import config_size, decoder_layers

_MATRIX_SIDE = {"cuda": 8192, "cpu": 1024}
_COPIED_BYTES = {"cuda": 2**29, "cpu": 2**26}  # larger than the caches
# A CPU gets many short trials, because other processes are starting at the same time and slow most of them down.
_TRIALS_AND_REPEATS = {"cuda": (4, 8), "cpu": (12, 1)}


@cache
def measure_rates(device: torch.device, dtype: torch.dtype) -> Rates:
    side = _MATRIX_SIDE[device.type]
    size = _COPIED_BYTES[device.type]
    # The values are random, because a GPU multiplies zeros faster: they take less power.
    generator = torch.Generator(device).manual_seed(0)
    left, right, result = torch.randn(3, side, side, dtype=dtype, device=device, generator=generator)
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
    return Rates(
        2 * side**3 / _best_seconds(lambda: torch.mm(left, right.T, out=result), device),
        2 * size / _best_seconds(lambda: target.copy_(source), device),
    )


def model_cost(model: PreTrainedModel, cache_width: int, dtype: torch.dtype) -> ModelCost:
    config = model.config.get_text_config(decoder=True)
    layers = decoder_layers(model)
    heads = config_size(config, "num_attention_heads") or 1
    kv_heads = config_size(config, "num_key_value_heads") or heads
    chosen = config_size(config, "num_experts_per_tok")
    # Experts are stacked along a first dimension, and a token takes only the chosen ones.
    body = sum(
        p.numel() * chosen // len(p) if chosen and p.ndim == 3 else p.numel()
        for layer in layers
        for p in layer.parameters()
        if p.ndim > 1
    )
    output_layer = model.get_output_embeddings()  # a classifier has none
    return ModelCost(
        body=body,
        head=output_layer.weight.numel() if isinstance(output_layer, torch.nn.Linear) else 0,
        attention=2 * cache_width * heads // kv_heads,
        cache=cache_width,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        trained=sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        width=dtype.itemsize,
    )


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    trials, repeats = _TRIALS_AND_REPEATS[device.type]
    times = []
    for _ in range(trials):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / repeats)
    return min(times)
