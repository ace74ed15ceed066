"""A bucket of weights in memory that an engine's process can open: by CUDA IPC, or on a CPU as a file with no name."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from workers.weight_sync.buckets import Bucket, WeightSyncError

_ALIGNMENT = 256
_DEVICE_ARGUMENT = 6  # of rebuild_cuda_tensor; each process has its own numbers for the GPUs


@dataclass(frozen=True)
class IpcBucket:
    place: str  # a GPU's UUID, or "cpu"
    handle: Any
    size: int
    contents: list[tuple[str, torch.dtype, torch.Size, int]]  # each with its offset in bytes

    def open(self, device: torch.device) -> Bucket:
        """Returns the tensors as views of the sender's memory, which stays allocated while they exist."""
        if device.type == "cuda":
            arguments = list(self.handle)
            arguments[_DEVICE_ARGUMENT] = device.index
            flat = reductions.rebuild_cuda_tensor(*arguments)
        else:
            flat = torch.from_file(self.handle, shared=True, size=self.size, dtype=torch.uint8)
        return [(name, _view(flat, dtype, shape, offset)) for name, dtype, shape, offset in self.contents]


def place_of(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"


def ipc_bucket_for(place: str, ipc_buckets: Sequence[IpcBucket]) -> IpcBucket:
    """Finds the bucket on a device by its UUID. Ray, the trainer and the engine may each number GPUs differently."""
    for ipc_bucket in ipc_buckets:
        if ipc_bucket.place == place:
            return ipc_bucket
    places = ", ".join(ipc_bucket.place for ipc_bucket in ipc_buckets)
    raise WeightSyncError(f"The engine runs on the device {place}, and its workers on {places}.")


@contextmanager
def packed(bucket: Bucket, device: torch.device) -> Iterator[IpcBucket]:
    """Copies a bucket into new shared memory.

    The memory is never reused, because vLLM holds a tensor until its layer is complete.
    """
    aligned_sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for _, tensor in bucket]
    *offsets, size = accumulate(aligned_sizes, initial=0)
    contents = [(name, t.dtype, t.shape, offset) for (name, t), offset in zip(bucket, offsets, strict=True)]

    def fill(flat: Tensor) -> None:
        for (_, tensor), (_, dtype, shape, offset) in zip(bucket, contents, strict=True):
            _view(flat, dtype, shape, offset).copy_(tensor.detach())

    if device.type == "cuda":
        flat = torch.empty(size, dtype=torch.uint8, device=device)
        fill(flat)
        torch.cuda.synchronize(device)
        try:
            yield IpcBucket(place_of(device), reductions.reduce_tensor(flat)[1], size, contents)
        finally:
            del flat
            torch.cuda.ipc_collect()
    else:
        with nameless_file() as path:
            fill(torch.from_file(path, shared=True, size=size, dtype=torch.uint8))
            yield IpcBucket(place_of(device), path, size, contents)


@contextmanager
def nameless_file() -> Iterator[str]:
    """Yields the path of an in-memory file. Unlike /dev/shm, it has no small size limit and is freed after a crash."""
    descriptor = os.memfd_create("rlcore")
    try:
        yield f"/proc/{os.getpid()}/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _view(flat: Tensor, dtype: torch.dtype, shape: torch.Size, offset: int) -> Tensor:
    """From `flat` [bytes] to [shape]."""
    return flat[offset : offset + shape.numel() * dtype.itemsize].view(dtype).view(shape)
