"""Sizes what the user left unset: the token budget and recomputation."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from workers.model.loading import decoder_layers

# Logits that exist at once, and the micro-batch beyond which a larger one is no faster.
CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**26}
_LARGEST_BUDGET = {"cuda": 16384, "cpu": 2048}
# Below this, FSDP's fixed cost for each micro-batch is estimated to outweigh recomputation.
_USEFUL_BUDGET = {"cuda": 4096, "cpu": 1024}
_SMALLEST_BUDGET = 1024


@dataclass(frozen=True)
class UpdateSize:
    token_budget: int
    recomputed_layers: int

    def __str__(self) -> str:
        layers = self.recomputed_layers
        how = f"with recomputation of {layers} layer{'s' * (layers > 1)}" if layers else "without recomputation"
        return f"micro-batches of up to {self.token_budget:,} tokens, {how}"


@dataclass(frozen=True)
class UpdateCost:
    """An estimate of the bytes that an update needs on one rank, beyond the weights and the optimizer."""

    working: int  # gathered weights and a chunk of logits
    layers: int
    layer: int  # what one keeps of a token for the backward pass
    layer_input: int  # all that it keeps if it is recomputed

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
        return cls(gathered + 12 * chunk_logits, layers, layer, width * hidden)

    def per_token(self, recomputed_layers: int) -> int:
        """A layer is recomputed once the kept ones are freed, and then has its activations and their gradients."""
        at_once = max(self.layers - recomputed_layers, 2 * bool(recomputed_layers))
        return at_once * self.layer + recomputed_layers * self.layer_input


def size_update(
    cost: UpdateCost,
    spare: int,
    device_type: str,
    longest_sequence: int,
    budget: int | None,
    recompute: bool | None,
) -> UpdateSize:
    """Keeps the user's `budget` and `recompute`. Recomputes the fewest layers with which a useful micro-batch fits."""
    room, layers = spare - cost.working, cost.layers if recompute else 0
    if recompute is None:
        tokens = max(longest_sequence, budget or _USEFUL_BUDGET[device_type])
        layers = next((n for n in range(cost.layers) if tokens * cost.per_token(n) <= room), cost.layers)
    if budget is None:
        fits = room // cost.per_token(layers)
        # Whole thousands, so that a little more or less free memory does not change the layout.
        budget = max(min(fits // 1024 * 1024, _LARGEST_BUDGET[device_type]), _SMALLEST_BUDGET)
    return UpdateSize(budget, layers)


def smaller_update(size: UpdateSize, longest_row: int, layers: int) -> UpdateSize | None:
    """Half the budget, while that makes the largest micro-batch smaller. Then all `layers` recomputed. Then nothing."""
    if size.token_budget > longest_row:
        return UpdateSize(max(size.token_budget // 2, longest_row), size.recomputed_layers)
    return None if size.recomputed_layers == layers else UpdateSize(size.token_budget, layers)
