"""Sizes what the user left unset: the token budget, recomputation and the engine's cache."""

from dataclasses import dataclass

import psutil
import torch
from transformers import PreTrainedModel

from rlcore.errors import UserError
from workers.model.loading import decoder_layers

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

    def free_on_gpu(self) -> int:
        self.release()
        return torch.cuda.mem_get_info(self.device)[0]

    def spare(self) -> int:
        """What a role may take now. On a CPU it is a fixed share, so that a run's rounding repeats."""
        if self.device.type == "cpu":
            return self.total() * 2 // 5
        return self.free_on_gpu() - max(self.total() // 10, 2 * GIB)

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


def optimizer_bytes(model: PreTrainedModel, shards: int) -> int:
    """One rank's share of the gradient and Adam's moments."""
    return 12 * sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad) // shards


def require_room(optimizers: int, free: int) -> None:
    if optimizers > free:
        raise UserError(
            f"Each GPU needs {optimizers / GIB:.1f} GiB for gradients and optimizers, and has "
            f"{free / GIB:.1f} GiB left beside the weights.\n"
            "param_offload and optimizer_offload are not built yet. Use more GPUs, leave fsdp_size at -1, "
            "train adapters with actor_rollout_ref.model.lora_rank=32, or choose a smaller model."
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
