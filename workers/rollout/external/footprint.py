"""The GPU memory that vLLM or SGLang takes. The plan needs it before either is imported."""

from rlcore.settings.schema.rollout import RolloutSettings
from workers.memory.device import GIB
from workers.rollout.interface import Footprint

_STATES_PER_SEQUENCE = 4  # an estimate
_PROCESS_BYTES = 3 * GIB  # an estimate of an engine's CUDA context, graphs and communicators
_WORKING_BYTES = 2 * GIB  # an estimate of its activations
_SAMPLER_BYTES = {"vllm": 12, "sglang": 32}  # for each logit. SGLang does seeded sampling in float64


def external_footprint(
    settings: RolloutSettings, *, devices: int, weight_bytes: int, token_bytes: int, kv_heads: int, vocabulary: int
) -> Footprint:
    """One device's share of an engine across `devices`. `weight_bytes` and `token_bytes` are of the whole model."""
    return Footprint(
        weights=weight_bytes // devices,
        token=token_bytes // min(devices, kv_heads),
        keeps_weights=False,
        processes=_PROCESS_BYTES,
        working=_WORKING_BYTES + _SAMPLER_BYTES[settings.name] * settings.max_num_seqs * vocabulary,
    )


def state_bytes_per_token(state_bytes: int, longest_sequence: int) -> int:
    """A hybrid model's recurrent state, spread over a sequence's tokens, by which these engines' caches are sized.

    A sequence has a few states in them: its own, and snapshots for the prefix cache.
    """
    return -(-_STATES_PER_SEQUENCE * state_bytes // longest_sequence)
