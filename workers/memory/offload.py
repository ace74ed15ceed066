"""Parks a device's tensors in host memory between their uses."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor


class Offload:
    """A parked tensor keeps its identity and loses its storage, so FSDP and the optimizer need not be told.

    Reading one is a crash. On CUDA the host's copy is pinned, and the copies are queued on the current stream.
    """

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[Tensor, bool]] = {}
        self._copies: dict[int, UntypedStorage] = {}
        self._parked: set[int] = set()

    def add(self, tensors: Iterable[Tensor], changing: bool) -> None:
        """Of any shapes. Those that are not `changing` are copied to the host only once."""
        self._tensors |= {id(tensor): (tensor, changing) for tensor in tensors}

    def park(self) -> None:
        for key, (tensor, changing) in self._tensors.items():
            if key in self._parked:
                continue
            storage, first = _storage(tensor), key not in self._copies
            if first:
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=tensor.is_cuda)
                self._copies[key] = copy.untyped_storage()
            if first or changing:
                self._copies[key].copy_(storage, non_blocking=True)
            self._free(key)

    def fetch(self) -> None:
        for key in self._tensors:
            if key in self._parked:
                self._restore(key)

    @contextmanager
    def reading(self, tensor: Tensor) -> Iterator[bool]:
        """Brings back `tensor` [any shape] alone, for a while. Yields whether it goes away again."""
        if parked := id(tensor) in self._parked:
            self._restore(id(tensor))
        try:
            yield parked
        finally:
            if parked:
                self._free(id(tensor))

    def _free(self, key: int) -> None:
        _storage(self._tensors[key][0]).resize_(0)
        self._parked.add(key)

    def _restore(self, key: int) -> None:
        storage, copy = _storage(self._tensors[key][0]), self._copies[key]
        storage.resize_(copy.nbytes())
        storage.copy_(copy, non_blocking=True)
        self._parked.remove(key)


def _storage(tensor: Tensor) -> UntypedStorage:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()
