"""Carries weights from the trainer's shards to an engine, a bounded bucket at a time."""

from collections.abc import Iterable, Iterator, Mapping

from torch import Size, Tensor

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


def checked(buckets: Iterable[Bucket], shapes: Mapping[str, Size]) -> Iterator[Bucket]:
    """Passes the buckets on. Fails on a tensor that `shapes` lacks, and at the end on one that did not come."""
    missing = set(shapes)
    for bucket in buckets:
        for name, tensor in bucket:
            if shapes.get(name) != tensor.shape:
                raise WeightSyncError(f"The engine has no parameter {name} of shape {list(tensor.shape)}.")
            missing.discard(name)
        yield bucket
    if missing:
        raise WeightSyncError(f"The weight sync left out {', '.join(sorted(missing))}.")
