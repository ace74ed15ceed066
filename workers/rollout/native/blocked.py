"""Speeds up a CPU's products. With few rows, a plain one spends much of its time rearranging the weights."""

from functools import partial

import torch
from torch import Tensor, nn

SMALLEST_WEIGHT = 2**16  # below this, the call costs more than it saves
_TYPICAL_ROWS = 64


class BlockedWeights:
    """Gives a model's linear layers copies of their weights in oneDNN's own layout, each made at its first use.

    The operators are those that torch's compiler emits for a frozen model. They have no public name.
    """

    def __init__(self, model: nn.Module) -> None:
        self._copies: dict[nn.Linear, Tensor] = {}
        for layer in model.modules() if torch.backends.mkldnn.is_available() else ():
            if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.numel() >= SMALLEST_WEIGHT:
                layer.forward = partial(self._multiply, layer)  # type: ignore[method-assign]

    def drop(self) -> None:
        """When the weights change, or their memory is wanted."""
        self._copies.clear()

    def _multiply(self, layer: nn.Linear, inputs: Tensor) -> Tensor:
        """From `inputs` [..., in features] to [..., out features]."""
        if layer not in self._copies:
            self._copies[layer] = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_ROWS)
        return torch.ops.mkldnn._linear_pointwise(inputs, self._copies[layer], layer.bias, "none", [], "")
