"""Carries weights from the trainer's shards to an engine, a bounded bucket at a time."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

Bucket = list[tuple[str, Tensor]]  # whole parameters, under their transformers names


class WeightSyncError(RuntimeError):
    pass


def in_buckets(tensors: Iterable[tuple[str, Tensor]], limit_bytes: float) -> Iterator[Bucket]:
    """A tensor over the limit goes alone. A bucket is emptied when the next is asked for, to free its memory."""
    bucket: Bucket = []
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit_bytes:
            yield bucket
            bucket.clear()
            size = 0
        bucket.append((name, tensor))
        size += tensor.nbytes
    if bucket:
        yield bucket


@torch.no_grad()
def copy_into(parameters: Mapping[str, Tensor], buckets: Iterable[Bucket]) -> None:
    """Overwrites every parameter in place, since CUDA graphs hold their addresses."""
    missing = set(parameters)
    for bucket in buckets:
        for name, tensor in bucket:
            if name not in parameters or parameters[name].shape != tensor.shape:
                raise WeightSyncError(f"The engine has no parameter {name} of shape {list(tensor.shape)}.")
            parameters[name].copy_(tensor)
            missing.discard(name)
    if missing:
        raise WeightSyncError(f"The weight sync left out {', '.join(sorted(missing))}.")
