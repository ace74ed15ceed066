"""Sizes what the user left unset: the token budget, recomputation and the engine's cache."""

from dataclasses import dataclass

import psutil
import torch
from transformers import PreTrainedModel

GIB = 2**30

# Logits that exist at once, and the micro-batch beyond which a larger one is no faster.
CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**26}
_LARGEST_BUDGET = {"cuda": 16384, "cpu": 2048}
_SMALLEST_BUDGET = 1024


@dataclass(frozen=True)
class DeviceMemory:
    """One worker's memory."""

    device: torch.device
    workers_on_node: int

    def total(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[1]
        return psutil.virtual_memory().total // self.workers_on_node

    def release(self) -> None:
        """Hands back what torch holds unused, so that the other role can have it in one piece."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def spare(self) -> int:
        """What a role may take now. On a CPU it is a fixed share, so that a run's rounding repeats."""
        if self.device.type == "cpu":
            return self.total() * 2 // 5
        self.release()
        free, total = torch.cuda.mem_get_info(self.device)
        return free - max(total // 10, 2 * GIB)

    def for_cache(self, utilization: float | None, engine_weights: int) -> int:
        if utilization is None:
            return self.spare()
        return min(self.spare(), int(utilization * self.total()) - engine_weights)


@dataclass(frozen=True)
class UpdateSize:
    token_budget: int
    recompute: bool


@dataclass(frozen=True)
class UpdateCost:
    """An estimate of the bytes that an update needs on one rank, beyond the weights."""

    fixed: int
    per_token: int
    per_token_recomputed: int

    @classmethod
    def of(
        cls, model: PreTrainedModel, layers: int, compute_type: torch.dtype, shards: int, chunk_logits: int
    ) -> "UpdateCost":
        config, width = model.config.get_text_config(decoder=True), compute_type.itemsize
        hidden = model.get_output_embeddings().in_features
        inner = getattr(config, "intermediate_size", None)
        layer = width * (16 * hidden + 4 * (inner if isinstance(inner, int) else 4 * hidden))
        parameters = sum(parameter.numel() for parameter in model.parameters())
        embeddings = 2 * model.get_output_embeddings().weight.numel()
        gradient_and_moments = 12 * parameters // shards
        gathered = width * parameters // shards + (2 * width + 4) * embeddings
        fixed = gradient_and_moments + gathered + 12 * chunk_logits
        return cls(fixed, layers * layer, layers * width * hidden + 2 * layer)


def size_update(
    cost: UpdateCost,
    spare: int,
    device_type: str,
    longest_sequence: int,
    budget: int | None,
    recompute: bool | None,
) -> UpdateSize:
    """Keeps the user's `budget` and `recompute`. Recomputes only if a useful micro-batch would not fit otherwise."""
    room = spare - cost.fixed
    if recompute is None:
        recompute = room // cost.per_token < max(longest_sequence, budget or _SMALLEST_BUDGET)
    if budget is None:
        fits = room // (cost.per_token_recomputed if recompute else cost.per_token)
        # Whole thousands, so that a little more or less free memory does not change the layout.
        budget = max(min(fits // 1024 * 1024, _LARGEST_BUDGET[device_type]), _SMALLEST_BUDGET)
    return UpdateSize(budget, recompute)
