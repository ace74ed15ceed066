"""Offloads a device's tensors to host memory between their uses."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

# A tensor's last block may be rounded up by this share of the tensor, which saves many tiny blocks and copies.
MOST_ROUNDING = 1 / 256


class Offloader:
    """Moves tensors to the host and back. Only their storage is freed, so FSDP and the optimizer keep working.

    Reading an offloaded tensor crashes. On CUDA the host's copy is pinned, and the copies are queued on the
    current stream.
    """

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[Tensor, bool]] = {}
        self._copies: dict[int, list[Tensor]] = {}  # each tensor's bytes, in blocks
        self._offloaded: set[int] = set()

    def add(self, tensors: Iterable[Tensor], changing: bool) -> None:
        """Registers tensors [any shape]. Those that are not `changing` are copied to the host only once."""
        self._tensors |= {id(tensor): (tensor, changing) for tensor in tensors}

    def offload(self) -> None:
        for key, (tensor, changing) in self._tensors.items():
            if key in self._offloaded:
                continue
            is_first_time = key not in self._copies
            if is_first_time:
                sizes = block_sizes(_storage(tensor).nbytes())
                self._copies[key] = [torch.empty(size, dtype=torch.uint8, pin_memory=tensor.is_cuda) for size in sizes]
            if is_first_time or changing:
                for on_host, on_device in self._blocks(key):
                    on_host.copy_(on_device, non_blocking=True)
            self._free(key)

    def onload(self) -> None:
        for key in self._tensors:
            if key in self._offloaded:
                self._restore(key)

    @contextmanager
    def reading(self, tensor: Tensor) -> Iterator[bool]:
        """Onloads `tensor` [any shape] for the `with` block. Yields whether it will be offloaded again afterwards."""
        offloaded = id(tensor) in self._offloaded
        if offloaded:
            self._restore(id(tensor))
        try:
            yield offloaded
        finally:
            if offloaded:
                self._free(id(tensor))

    def _free(self, key: int) -> None:
        _storage(self._tensors[key][0]).resize_(0)
        self._offloaded.add(key)

    def _restore(self, key: int) -> None:
        _storage(self._tensors[key][0]).resize_(sum(map(len, self._copies[key])))
        for on_host, on_device in self._blocks(key):
            on_device.copy_(on_host, non_blocking=True)
        self._offloaded.remove(key)

    def _blocks(self, key: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each block of a tensor's copy, with the same bytes of the tensor's storage. Both are [bytes]."""
        tensor, _ = self._tensors[key]
        copies = self._copies[key]
        as_bytes = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(_storage(tensor))
        return zip(copies, as_bytes.split([len(copy) for copy in copies]), strict=True)


def block_sizes(size: int) -> list[int]:
    """Splits `size` bytes into powers of two and a remainder that is close to one.

    PyTorch rounds every pinned allocation up to a power of two, so one block for a tensor could take twice its size.
    """
    sizes = []
    left = size
    while left:
        rounded_up = 1 << (left - 1).bit_length()
        sizes.append(left if rounded_up - left <= size * MOST_ROUNDING else rounded_up // 2)
        left -= sizes[-1]
    return sizes


def _storage(tensor: Tensor) -> UntypedStorage:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()
