"""Finds out what a model needs by trying it, so that no list of architectures has to be kept."""

import logging
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlcore.batching.batch import Batch
from rlcore.batching.packing import pack
from rlcore.errors import first_line
from workers.model.attention import AttentionCall, UnsupportedAttention, route_attention
from workers.model.flash import suits_flash
from workers.model.head import LogitTransform, run_body
from workers.model.loading import decoder_layers, longrope_limit
from workers.model.packed_attention import PackedAttention
from workers.model.recurrent.layers import LAYER_TYPES, RecurrentCall, recurrent_layers
from workers.model.recurrent.packed import PackedRecurrence
from workers.model.vision import placeholder_ids


@dataclass(frozen=True)
class CacheShape:
    """The shape of one token's keys and values in one layer's KV cache."""

    kv_heads: int
    key_dim: int
    value_dim: int

    @property
    def width(self) -> int:
        return self.kv_heads * (self.key_dim + self.value_dim)


@dataclass(frozen=True)
class StateShape:
    """One of the tensors that a recurrent layer keeps for a sequence, whatever its length."""

    name: str
    size: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.dtype.itemsize


@dataclass(frozen=True)
class Architecture:
    logits: LogitTransform
    cache_width: int  # elements per token in the KV cache, over all layers
    cache_shapes: tuple[CacheShape, ...] = ()
    suits_flash: bool = False
    notes: tuple[str, ...] = ()  # for the user, at start-up
    state_shapes: tuple[tuple[StateShape, ...], ...] = ()  # for each recurrent layer of a hybrid model

    @property
    def state_bytes(self) -> int:
        """Of one sequence, over all recurrent layers."""
        return sum(shape.nbytes for layer in self.state_shapes for shape in layer)

    @property
    def packs(self) -> bool:
        """Whether sequences can be packed. If not, each pass runs one, with the model's own attention and cache."""
        return bool(self.cache_shapes)


@torch.no_grad()
def inspect_architecture(
    model: PreTrainedModel, longest_sequence: int, float32_output_layer: bool = False
) -> Architecture:
    """Finds out what an unsharded model needs by running a few tokens through it. The model is left unchanged."""
    logits = replace(
        LogitTransform.measure(model), float32_layer=float32_output_layer, masked_ids=placeholder_ids(model)
    )
    own_attention = model.config._attn_implementation
    try:
        _check_config(model, longest_sequence)
        calls, states = _try_packing(model)
        _check_windows(model, calls, longest_sequence)
    except UnsupportedAttention as reason:
        note = (
            f"{type(model).__name__} cannot be packed or paged, because {reason}. The trainer and the "
            "native engine take one sequence at a time, which is exact but many times slower."
        )
        full_attention = 2 * model.get_output_embeddings().in_features * len(decoder_layers(model))
        return Architecture(logits, full_attention, notes=(note,))
    finally:
        model.config._attn_implementation = own_attention
    shapes = tuple(CacheShape(*call.key.shape[1:], call.value.shape[2]) for call in calls)  # type: ignore[call-arg]
    width = sum(shape.width for shape in shapes)
    return Architecture(logits, width, shapes, all(map(suits_flash, calls)), _describe(calls, len(states)), states)


def _check_config(model: PreTrainedModel, longest_sequence: int) -> None:
    """Rejects features that prevent packing, but that a short trial would not reveal."""
    config = model.config.get_text_config(decoder=True)
    kinds = getattr(config, "layer_types", None) or ()
    other = [kind for kind in kinds if kind not in ("full_attention", "sliding_attention")]
    if other and not (set(other) <= set(LAYER_TYPES) and len(other) == len(recurrent_layers(model)) < len(kinds)):
        raise UnsupportedAttention(f"it has {' and '.join(sorted(set(other)))} layers")
    if longest_sequence > (longrope_limit(model) or longest_sequence):
        raise UnsupportedAttention("its rotary frequencies depend on the longest sequence of a batch")


def _try_packing(model: PreTrainedModel) -> tuple[list[AttentionCall], tuple[tuple[StateShape, ...], ...]]:
    """Checks that a short response, packed behind a sibling, gives the same hidden states as it does alone.

    Returns each attention layer's call, and the shapes of each recurrent layer's states.
    """
    ids = sorted((torch.arange(1, 16) * 7 % model.get_output_embeddings().out_features).tolist())  # as rows are packed
    prompt = ids[:3]
    sibling = ids[3:10]
    response = ids[10:]
    packed = pack(Batch.from_rows([prompt, prompt], [sibling, response], [0, 0]))
    attention = PackedAttention(packed.segments, model.device)
    recurrence = PackedRecurrence(packed.segments, model.device, interval=len(prompt))
    calls = []
    state_shapes = []

    def attend(call: AttentionCall) -> Tensor:
        calls.append(call)
        return attention(call)

    def recur(call: RecurrentCall) -> Tensor:
        _, states = call.run(call.hidden[None], {})
        state_shapes.append(tuple(StateShape(name, state.shape[1:], state.dtype) for name, state in states.items()))
        return recurrence(call)

    try:
        model.config._attn_implementation = "eager"  # the others may leave out soft caps and sinks
        alone, _ = run_body(model, torch.tensor(prompt + response[:-1], device=model.device), use_cache=False)
        route_attention(model)
        token_ids = packed.token_ids.to(model.device)
        positions = packed.positions.to(model.device)
        recur_if_hybrid = recur if recurrent_layers(model) else None
        hidden, _ = run_body(model, token_ids, attend, recur_if_hybrid, position_ids=positions[None], use_cache=False)
    except UnsupportedAttention:
        raise
    except Exception as error:  # model code can raise any error on arguments that it does not expect
        logging.getLogger(__name__).warning("The trial of packed attention failed.", exc_info=True)
        raise UnsupportedAttention(f"a packed trial failed ({first_line(error)})") from error
    if not calls:
        raise UnsupportedAttention("it does not use transformers' attention interface")
    actual = hidden[1 - len(response) :].float()
    expected = alone[len(prompt) :].float()
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    # In bfloat16, rounding alone can send a token to another expert, so the median error is checked there.
    if not (errors.max() < 1e-3 if model.dtype == torch.float32 else errors.median() < 0.1):
        raise UnsupportedAttention("a packed trial gave other results than a plain one")
    return calls, tuple(state_shapes)


def _check_windows(model: PreTrainedModel, calls: list[AttentionCall], longest_sequence: int) -> None:
    config = model.config.get_text_config(decoder=True)
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None)
    slides = window and window < longest_sequence and (not layer_types or "sliding_attention" in layer_types)
    if slides and all(call.rule.window is None for call in calls):
        raise UnsupportedAttention("it does not pass its sliding window to the attention function")


def _describe(calls: list[AttentionCall], recurrent_count: int) -> tuple[str, ...]:
    features = {"a sliding window": "window", "soft-capped scores": "softcap", "sinks": "sinks"}
    found = [words for words, name in features.items() if any(getattr(c.rule, name) is not None for c in calls)]
    notes = [f"The model's attention has {' and '.join(found)}, which is computed exactly."] if found else []
    if recurrent_count:
        notes.append(
            f"The model is a hybrid: {recurrent_count} of its layers keep a recurrent state for each sequence, which "
            "is computed exactly."
        )
    return tuple(notes)
