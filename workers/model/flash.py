"""FlashAttention over a packed row: the flash-attn package's where it is installed, and otherwise torch's own."""

import inspect
from collections.abc import Sequence
from functools import cache
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from rlcore.errors import first_line
from workers.model.attention import AttentionCall

# Some torch versions take grouped heads only when asked, and earlier ones lack the argument.
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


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


def flash_attention(call: AttentionCall, offsets: Sequence[Tensor], longest: Sequence[int]) -> Tensor:
    """Runs variable-length causal attention over a packed row. Returns [tokens, heads, dim].

    `offsets` holds the cumulative lengths [segments + 1] of the queries and of the keys, and `longest` their maxima.
    If a segment has more keys than queries, both kernels align the last of each, as a shared prompt needs.
    """
    arguments = (call.query, call.key, call.value, offsets[0], offsets[1], longest[0], longest[1])
    window = (-1 if call.rule.window is None else call.rule.window - 1, 0)
    package, _ = _package()
    if package:
        return package.flash_attn_varlen_func(
            *arguments, softmax_scale=call.rule.scale, causal=True, window_size=window
        )
    output = varlen_attn(*arguments, scale=call.rule.scale, window_size=window, **_GROUPED_HEADS)  # type: ignore[arg-type]
    assert isinstance(output, Tensor)
    return output
