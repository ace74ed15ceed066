"""Routes a transformers model's attention to a function, which each forward call passes as `attend`."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

_NAME = "rlcore"


@dataclass(frozen=True)
class ScoreRule:
    """How queries and keys become weights. It holds no activations, so a checkpoint that keeps it keeps none."""

    scale: float
    window: int | None = None  # the sliding window: a token attends to this many, itself included
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)
    sinks: Tensor | None = None  # [heads], the score of a further key whose value is zero

    @property
    def needs_explicit_scores(self) -> bool:
        """Whether the scores must be materialised, because torch's fused attention has no soft cap or sinks."""
        return self.softcap is not None or self.sinks is not None


@dataclass(frozen=True)
class AttentionCall:
    """One layer's causal attention."""

    query: Tensor  # [tokens, heads, key dim]
    key: Tensor  # [tokens, kv heads, key dim]
    value: Tensor  # [tokens, kv heads, value dim]
    rule: ScoreRule


class Attend(Protocol):
    def __call__(self, call: AttentionCall) -> Tensor:
        """Returns one layer's attention output: [tokens, heads, value dim]."""


class UnsupportedAttention(Exception):
    """The model's attention needs something that `AttentionCall` cannot express."""


def route_attention(model: PreTrainedModel) -> None:
    """From now on the model takes one row of tokens and an `attend` argument, and builds no mask."""
    model.config._attn_implementation = _NAME


# Compiled layers stop at this call, so they never specialise on a batch's layout.
@torch.compiler.disable
def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    """`query`, `key` and `value` are [1, heads, tokens, dim]. Returns [1, tokens, heads, dim]."""
    if attend is None:
        raise UnsupportedAttention("its layers do not pass arguments on to their attention")
    if attention_mask is not None or other.get("position_bias") is not None:
        raise UnsupportedAttention("its attention has a mask or a bias of its own")
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return attend(AttentionCall(query, key, value, ScoreRule(scale, sliding_window, softcap, s_aux)))[None], None


AttentionInterface.register(_NAME, _attention)
