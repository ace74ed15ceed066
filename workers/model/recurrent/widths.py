"""The sizes of a hybrid model's recurrent layers, which the memory plan reads without running them."""

from dataclasses import dataclass
from typing import Self

from torch import nn
from transformers import PreTrainedModel

from workers.model.recurrent.layers import recurrent_layers

_FLOAT32 = 4


@dataclass(frozen=True)
class RecurrentWidths:
    """All are zero for a model that has no such layer. A convolutional layer has no heads."""

    layers: int = 0
    channels: int = 0  # of the convolution
    kernel: int = 0
    heads: int = 0
    key_dim: int = 0
    value_dim: int = 0

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        """`model` may be on the meta device."""
        layers = recurrent_layers(model)
        if not layers:
            return cls()
        layer = layers[0]
        convolutions = [module for module in layer.modules() if isinstance(module, nn.Conv1d)]
        return cls(
            layers=len(layers),
            channels=sum(convolution.out_channels for convolution in convolutions),
            kernel=max((convolution.kernel_size[0] for convolution in convolutions), default=0),
            heads=getattr(layer, "num_v_heads", 0),
            key_dim=getattr(layer, "head_k_dim", 0),
            value_dim=getattr(layer, "head_v_dim", 0),
        )

    @property
    def heads_width(self) -> int:
        """Of a token's queries, keys or values in the gated delta rule."""
        return self.heads * max(self.key_dim, self.value_dim)

    def layer_state(self, width: int) -> int:
        """The bytes of one sequence's state in one layer, at `width` bytes for a number in the compute type."""
        return width * self.channels * (self.kernel - 1) + _FLOAT32 * self.heads * self.key_dim * self.value_dim

    def state(self, width: int) -> int:
        """The same over all layers."""
        return self.layers * self.layer_state(width)
