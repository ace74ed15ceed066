"""The engine's copy of the model's parameters, which can be freed between rollouts."""

from collections.abc import Iterable

import torch
from torch import nn

from workers.weight_sync.buckets import Bucket, checked


class EngineWeights:
    """Frees and overwrites a model's parameters.

    Every `Parameter` object keeps its identity and its shape, so tied weights stay tied. Buffers are never freed,
    because a weight sync does not carry them.
    """

    def __init__(self, model: nn.Module) -> None:
        self._parameters = dict(model.named_parameters())
        self.nbytes = sum(parameter.nbytes for parameter in self._parameters.values())
        self.loaded = True

    def release(self) -> None:
        """Replaces each parameter's data with a single zero, expanded to its shape.

        Resizing the storage instead would fail for a parameter that is mapped from a file, and would turn a stray
        read into a segmentation fault.
        """
        self.loaded = False
        for parameter in self._parameters.values():
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)

    @torch.no_grad()
    def load(self, buckets: Iterable[Bucket]) -> None:
        """Overwrites every parameter. Those that were not released keep their addresses, which CUDA graphs hold."""
        if not self.loaded:
            self.release()  # A sync that failed may have left some of them allocated.
            for parameter in self._parameters.values():
                parameter.data = parameter.new_empty(parameter.shape)
        shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        for bucket in checked(buckets, shapes):
            for name, tensor in bucket:
                self._parameters[name].copy_(tensor)
        self.loaded = True

    def check_loaded(self) -> None:
        if not self.loaded:
            raise RuntimeError(
                "The native engine has no weights, because it frees them while it sleeps. "
                "Call load_weights before wake."
            )
