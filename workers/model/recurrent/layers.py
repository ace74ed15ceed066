"""Routes a hybrid model's recurrent layers to a function, which each forward call passes as `recur`.

A recurrent layer is a linear attention or a short convolution. It would carry its state from one sequence of a packed
row into the next. So that function regroups the row's tokens into stacks, with one sequence in each row of a stack, and
runs the model's own code on those. The rest of the model sees the packed row.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from workers.model.loading import decoder_layers

# A short trial in bfloat16 might not reveal that some other kind of layer ignores the state that it is given.
_CLASS_ENDINGS = ("GatedDeltaNet", "ShortConv")
LAYER_TYPES = ("linear_attention", "conv")  # their names in a config's `layer_types`

# The gated delta rule works on chunks of this many tokens, and pads each row to a whole number of them.
CHUNK = 64

# What one layer remembers of some sequences, by name. Each tensor is [rows, ...], and zeros mean no earlier token.
States = dict[str, Tensor]


@dataclass(frozen=True)
class RecurrentCall:
    """One recurrent layer's work on a packed row."""

    layer: nn.Module
    hidden: Tensor  # [tokens, hidden]

    def run(self, stack: Tensor, states: States) -> tuple[Tensor, States]:
        """Continues sequences from `states`, which is empty if all begin here, with `stack` [rows, length, hidden].

        Returns the output [rows, length, hidden], and the states after the last column, so any padding is in them.
        """
        cache = _Cache(states)
        return type(self.layer).forward(self.layer, stack, cache), cache.states


class Recur(Protocol):
    def __call__(self, call: RecurrentCall) -> Tensor:
        """Returns one recurrent layer's output: [tokens, hidden]."""


def recurrent_layers(model: PreTrainedModel) -> list[nn.Module]:
    modules = (module for layer in decoder_layers(model) for module in layer.modules())
    return [module for module in modules if type(module).__name__.endswith(_CLASS_ENDINGS)]


def route_recurrent_layers(model: PreTrainedModel, attention: str) -> None:
    """The layers call `recur` for as long as the model's attention implementation has the name `attention`."""
    for layer in recurrent_layers(model):
        layer.forward = partial(_forward, layer, model.config, attention)


def chunked_length(length: int) -> int:
    return -(-length // CHUNK) * CHUNK


@torch.compiler.disable  # The stacks differ from pass to pass. The rest of a compiled layer is two graphs.
def _forward(layer: nn.Module, config: Any, attention: str, /, *args: Any, **kwargs: Any) -> Tensor:
    if config._attn_implementation != attention:
        return type(layer).forward(layer, *args, **kwargs)
    if kwargs.get("recur") is None:
        raise ValueError(f"{type(layer).__name__} was not told where the sequences of its packed row begin")
    hidden = args[0] if args else kwargs["hidden_states"]
    return kwargs["recur"](RecurrentCall(layer, hidden.squeeze(0)))[None]


class _Cache:
    """The methods of transformers' `Cache` that a recurrent layer calls. They replace states, and never overwrite them.

    So a state can be shared by several sequences, and has a gradient.
    """

    def __init__(self, states: States) -> None:
        self.states = dict(states)

    # transformers 5.19, which SGLang needs, reads `layers` and asks `has_previous_state`. Later ones call the getters.
    @property
    def layers(self) -> Mapping[int, SimpleNamespace]:
        return defaultdict(lambda: SimpleNamespace(record_past=True, recurrent_states=[self.get_recurrent_state(0)]))

    def has_previous_state(self, layer_idx: int, state_idx: int = 0) -> bool:
        return bool(self.states)

    def is_recording_past(self, layer_idx: int) -> bool:
        """Keeps the layer from the convolution kernel that works in place."""
        return True

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(f"conv {state_idx}")

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """Returns `inputs` [rows, channels, length] behind the earlier inputs that the kernel reaches."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        if earlier is None:
            earlier = inputs.new_zeros(*inputs.shape[:2], conv_kernel_size - 1)
        joined = torch.cat([earlier, inputs], dim=2)
        self.states[f"conv {state_idx}"] = joined[:, :, inputs.shape[2] :].clone()
        return joined

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(f"recurrent {state_idx}")

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        """`state` is [rows, heads, key dim, value dim]."""
        self.states[f"recurrent {state_idx}"] = state
        return state
