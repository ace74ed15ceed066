"""A linear layer with 16-bit operands and a float32 result, which makes no float32 copy of the whole weight."""

from typing import Any

import torch
from torch import Tensor, nn

CPU_BLOCK_WEIGHTS = 2**18


def float32_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """From `inputs` [tokens, in features], of the weight's type, to [tokens, out features]. Skips the layer's hooks."""
    return _Float32Linear.apply(inputs, layer.weight, layer.bias)


class _Float32Linear(torch.autograd.Function):
    """torch has no derivative for `mm` with an `out_dtype`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`inputs` is [tokens, in features], `weight` is [out features, in features], and `bias` is [out features]."""
        ctx.save_for_backward(inputs, weight)
        outputs = _matmul(inputs, weight)
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """`gradient` is [tokens, out features], in float32.

        It is split into its rounded value and the remainder, both in the weight's type. The two together keep twice
        as many bits as one, and can be multiplied by the weight as it is.
        """
        inputs, weight = ctx.saved_tensors
        parts = weight.new_empty(2, *gradient.shape)
        rounded, remainder = parts.unbind()
        rounded.copy_(gradient)
        torch.sub(gradient, rounded, out=remainder)

        needs_inputs, needs_weight, needs_bias = ctx.needs_input_grad
        inputs_grad = torch.addmm(remainder @ weight, rounded, weight) if needs_inputs else None
        # One matmul over both parts adds them up before it rounds, and makes a single tensor of the weight's size.
        weight_grad = parts.flatten(0, 1).T @ inputs.repeat(2, 1) if needs_weight else None
        bias_grad = gradient.sum(0) if needs_bias else None
        return inputs_grad, weight_grad, bias_grad


def _matmul(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs` [tokens, in features] times the transpose of `weight` [out features, in features], in float32."""
    if not inputs.is_cpu:
        return torch.mm(inputs, weight.T, out_dtype=torch.float32)
    # A CPU has no such kernel. Converting a block that stays in its cache is as fast as reading a kept float32 copy.
    inputs = inputs.float()
    outputs = inputs.new_empty(len(inputs), len(weight))
    rows = max(CPU_BLOCK_WEIGHTS // weight.shape[1], 1)
    for block, columns in zip(weight.split(rows), outputs.split(rows, dim=1), strict=True):
        torch.mm(inputs, block.float().T, out=columns)
    return outputs
