"""Routes a transformers model's attention to a function, which each forward call passes as `attend`.

A compiled layer reaches that function through a custom operator, and names it by a handle, which is a tensor. So the
layer is one graph, and its code depends neither on the function nor on a batch's layout.
"""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from workers.model.recurrent.layers import route_recurrent_layers

_NAME = "rlcore"
_numbers = itertools.count()
_functions: dict[int, "Attend"] = {}  # by the number in their handle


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

    @classmethod
    def of(cls, inputs: Sequence[Tensor], rule: ScoreRule) -> Self:
        """The call that has these `inputs`."""
        query, key, value, *sinks = inputs
        return cls(query, key, value, replace(rule, sinks=sinks[0] if sinks else None))

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors that can have a gradient: the query, the key, the value, and any sinks."""
        sinks = [] if self.rule.sinks is None else [self.rule.sinks]
        return [self.query, self.key, self.value, *sinks]


class Attend(Protocol):
    def __call__(self, call: AttentionCall) -> Tensor:
        """Returns one layer's attention output: [tokens, heads, value dim]."""


class TrainableAttend(Attend, Protocol):
    """What a compiled layer needs in a pass with a gradient, since autograd does not look inside an operator."""

    def forward(self, call: AttentionCall) -> tuple[Tensor, Tensor]:
        """Returns the output, and what `backward` needs of the softmax: [heads, tokens] in float32."""

    def backward(self, call: AttentionCall, output: Tensor, log_totals: Tensor, output_grad: Tensor) -> list[Tensor]:
        """From `forward`'s results and the gradient of its output to the gradients of `call.inputs`."""


class UnsupportedAttention(Exception):
    """The model's attention needs something that `AttentionCall` cannot express."""


def attend_with_autograd(attend: TrainableAttend, call: AttentionCall) -> Tensor:
    """Connects `attend`'s two passes to autograd, in a layer that is not compiled. Returns [tokens, heads, dim]."""
    return _TwoPasses.apply(attend, call.rule, *call.inputs)


class _TwoPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attend: TrainableAttend, rule: ScoreRule, *inputs: Tensor) -> Tensor:
        output, log_totals = attend.forward(AttentionCall.of(inputs, rule))
        ctx.save_for_backward(*inputs, output, log_totals)
        ctx.attend = attend
        ctx.rule = rule
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, log_totals = ctx.saved_tensors
        return None, None, *ctx.attend.backward(AttentionCall.of(inputs, ctx.rule), output, log_totals, output_grad)


def route_attention(model: PreTrainedModel) -> None:
    """From now on the model takes one row of tokens and an `attend` argument, and builds no mask.

    A hybrid model takes `recur` too. A vision tower keeps its own attention.
    """
    parts = [name for name in model.config.sub_configs if name != "vision_config"]
    model.config._attn_implementation = dict.fromkeys(["", *parts], _NAME)
    route_recurrent_layers(model, _NAME)


def attend_handle(attend: Attend) -> Tensor:
    """Returns the scalar that a model takes as `attend`. It keeps the function alive, as a backward pass needs."""
    number = next(_numbers)
    _functions[number] = attend
    handle = torch.tensor(number, device="cpu")
    weakref.finalize(handle.untyped_storage(), _functions.pop, number)
    return handle


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Tensor | None = None,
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
    call = AttentionCall(query, key, value, ScoreRule(scale, sliding_window, softcap, s_aux))
    if not torch.compiler.is_compiling():
        return _functions[int(attend)](call)[None], None
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.inputs)
    output, _ = _operator(query, key, value, s_aux, attend, scale, sliding_window, softcap, trains)
    return output[None], None


# torch's cache of compiled code knows an operator by its name alone. So rename these two if you change their shapes,
# or what the first saves for the second. The query comes first, since Inductor takes an operator's device from there.
@torch.library.custom_op("rlcore::attention", mutates_args=())
def _operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    handle: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    trains: bool,
) -> tuple[Tensor, Tensor]:
    """Returns what `TrainableAttend.forward` does. Without `trains`, the second result is empty."""
    attend = _functions[int(handle)]
    call = AttentionCall(query, key, value, ScoreRule(scale, window, softcap, sinks))
    if trains:
        output, log_totals = cast(TrainableAttend, attend).forward(call)
    else:
        output = attend(call)
        log_totals = query.new_empty(0, dtype=torch.float32)
    return output.to(query.dtype).contiguous(), log_totals.contiguous()


@torch.library.custom_op("rlcore::attention_backward", mutates_args=())
def _backward_operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    handle: Tensor,
    output: Tensor,
    log_totals: Tensor,
    output_grad: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> list[Tensor]:
    attend = cast(TrainableAttend, _functions[int(handle)])
    call = AttentionCall(query, key, value, ScoreRule(scale, window, softcap, sinks))
    return [gradient.contiguous() for gradient in attend.backward(call, output, log_totals, output_grad)]


@_operator.register_fake
def _result_shapes(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = query.shape
    trains = others[-1]
    log_totals = query.new_empty((heads, tokens) if trains else 0, dtype=torch.float32)
    return query.new_empty(tokens, heads, value.shape[2]), log_totals


@_backward_operator.register_fake
def _gradient_shapes(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (query, key, value, sinks) if tensor is not None]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, scale, window, softcap, _ = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.constants = (scale, window, softcap)


def _backward(ctx: Any, output_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query_grad, key_grad, value_grad, *others = _backward_operator(*ctx.saved_tensors, output_grad, *ctx.constants)
    sinks_grad = others[0] if others else None
    return query_grad, key_grad, value_grad, sinks_grad, None, None, None, None, None


_operator.register_autograd(_backward, setup_context=_save_for_backward)
AttentionInterface.register(_NAME, _attention)
