"""Sizes what the user left unset: the token budget and recomputation."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from workers.model.loading import decoder_layers

# Logits that exist at once, and the micro-batch beyond which a larger one is no faster.
CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**26}
_LARGEST_BUDGET = {"cuda": 16384, "cpu": 2048}
_SMALLEST_BUDGET = 1024


@dataclass(frozen=True)
class UpdateSize:
    token_budget: int
    recompute: bool


@dataclass(frozen=True)
class UpdateCost:
    """An estimate of the bytes that an update needs on one rank, beyond the weights and the optimizer."""

    working: int  # gathered weights and a chunk of logits
    per_token: int
    per_token_recomputed: int

    @classmethod
    def of(cls, model: PreTrainedModel, compute_type: torch.dtype, reshards: bool, chunk_logits: int) -> "UpdateCost":
        config, width = model.config.get_text_config(decoder=True), compute_type.itemsize

        def size(name: str, default: int) -> int:
            value = getattr(config, name, None)
            return value if isinstance(value, int) and value > 0 else default

        hidden, layers = model.get_output_embeddings().in_features, len(decoder_layers(model))
        attention = max(hidden, size("num_attention_heads", 0) * size("head_dim", 0))
        inner = size("intermediate_size", 4 * hidden)
        experts = size("num_experts_per_tok", 0) * (4 * size("moe_intermediate_size", inner) + 5 * hidden)
        layer = width * (8 * hidden + 8 * attention + max(4 * inner, experts))

        parameters = sum(parameter.numel() for parameter in model.parameters())
        embeddings = model.get_input_embeddings().weight.numel() + model.get_output_embeddings().weight.numel()
        gathered = width * parameters // (layers if reshards else 1) + (2 * width + 4) * embeddings
        return cls(
            working=gathered + 12 * chunk_logits,
            per_token=layers * layer,
            per_token_recomputed=layers * width * hidden + 2 * layer,
        )


def size_update(
    cost: UpdateCost,
    spare: int,
    device_type: str,
    longest_sequence: int,
    budget: int | None,
    recompute: bool | None,
) -> UpdateSize:
    """Keeps the user's `budget` and `recompute`. Recomputes only if a useful micro-batch would not fit otherwise."""
    room = spare - cost.working
    if recompute is None:
        recompute = room // cost.per_token < max(longest_sequence, budget or _SMALLEST_BUDGET)
    if budget is None:
        fits = room // (cost.per_token_recomputed if recompute else cost.per_token)
        # Whole thousands, so that a little more or less free memory does not change the layout.
        budget = max(min(fits // 1024 * 1024, _LARGEST_BUDGET[device_type]), _SMALLEST_BUDGET)
    return UpdateSize(budget, recompute)


def smaller_update(size: UpdateSize, longest_row: int) -> UpdateSize | None:
    """Half the budget, while that makes the largest micro-batch smaller. Then recomputation. Then nothing."""
    if size.token_budget > longest_row:
        return UpdateSize(max(size.token_budget // 2, longest_row), size.recompute)
    return None if size.recompute else UpdateSize(size.token_budget, True)
