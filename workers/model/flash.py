"""FlashAttention over a packed row: the flash-attn package's where it is installed, and otherwise torch's own."""

from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rlcore.errors import first_line
from workers.model.attention import AttentionCall


@cache
def _package() -> tuple[ModuleType | None, str]:
    """Returns the flash-attn module, or None if it is unusable, and a description of the kernels that will run."""
    try:
        import flash_attn
        from flash_attn import flash_attn_varlen_func  # noqa: F401  (flash-attn-4 has the package's name, and not this)
    except ImportError as error:
        absent = error.name == "flash_attn"
        cause = "is not installed" if absent else f"does not load ({first_line(error)})"
        return None, f"torch's own FlashAttention kernels, since flash-attn {cause}"
    return flash_attn, f"flash-attn {flash_attn.__version__}"


def suits_flash(call: AttentionCall) -> bool:
    """Whether the kernels compute this kind of attention exactly, given the right device and type."""
    dim = call.query.shape[-1]
    return not call.rule.needs_explicit_scores and dim == call.value.shape[-1] and dim % 8 == 0 and dim <= 256


def flash_applies(call: AttentionCall) -> bool:
    return call.query.is_cuda and call.query.dtype == torch.bfloat16 and suits_flash(call)


def describe_kernels(device: torch.device, dtype: torch.dtype, suits: bool) -> str:
    if device.type != "cuda" or dtype != torch.bfloat16:
        return "torch's plain kernels, since flash-attn and similar kernels need bfloat16 on a GPU"
    if not suits:
        return "torch's plain kernels, since flash-attn and similar kernels do not support this model's attention"
    _, description = _package()
    return description


@dataclass(frozen=True)
class FlashRow:
    """Variable-length causal attention over a packed row. Its two passes are called directly, with no autograd.

    If a segment has more keys than queries, both kernels align the last of each, as a shared prompt needs.
    """

    query_offsets: Tensor  # [segments + 1] in int32, the cumulative lengths
    key_offsets: Tensor  # the same for the keys
    longest_query: int
    longest_key: int

    def forward(self, call: AttentionCall) -> tuple[Tensor, Tensor]:
        """Returns the output [tokens, heads, dim], and the log of each softmax's denominator [heads, tokens]."""
        arguments = (call.query, call.key, call.value, *self._lengths)
        package, _ = _package()
        if package:
            results = package.flash_attn_varlen_func(
                *arguments,
                softmax_scale=call.rule.scale,
                causal=True,
                window_size=(_earlier_keys(call), 0),
                return_attn_probs=True,  # without dropout, this adds only the denominators
            )
        else:
            results = torch.ops.aten._flash_attention_forward(
                *arguments, return_debug_mask=False, **_torch_options(call)
            )
        return results[0], results[1]

    def backward(self, call: AttentionCall, output: Tensor, log_totals: Tensor, output_grad: Tensor) -> list[Tensor]:
        """From `forward`'s results and the gradient of its output to the gradients of the query, key and value."""
        tensors = (output_grad.contiguous(), *call.inputs, output, log_totals.contiguous())
        package, _ = _package()
        if package:
            gradients = [tensor.new_empty(tensor.shape) for tensor in call.inputs]
            package.flash_attn_interface._flash_attn_varlen_backward(
                *tensors,
                *gradients,
                *self._lengths,
                dropout_p=0.0,
                softmax_scale=call.rule.scale,
                causal=True,
                window_size_left=_earlier_keys(call),
                window_size_right=0,
                softcap=0.0,
                alibi_slopes=None,
                deterministic=False,
            )
            return gradients
        dropout_state = {"rng_state": output.new_zeros(2, dtype=torch.uint64), "unused": log_totals.new_empty(0)}
        return list(
            torch.ops.aten._flash_attention_backward(*tensors, *self._lengths, **dropout_state, **_torch_options(call))
        )

    @property
    def _lengths(self) -> tuple[Tensor, Tensor, int, int]:
        return self.query_offsets, self.key_offsets, self.longest_query, self.longest_key


def _earlier_keys(call: AttentionCall) -> int:
    """How many keys before its own a query attends to, or -1 for all."""
    return -1 if call.rule.window is None else call.rule.window - 1


def _torch_options(call: AttentionCall) -> dict[str, Any]:
    return {
        "dropout_p": 0.0,
        "is_causal": call.rule.window is None,  # a window that ends at the query is causal by itself
        "scale": call.rule.scale,
        "window_size_left": _earlier_keys(call),
        "window_size_right": 0,
    }
