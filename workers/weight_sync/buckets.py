"""Carries weights from the trainer's shards to an engine, a bounded bucket at a time."""

from collections.abc import Iterable, Iterator, Mapping

from torch import Size, Tensor

Bucket = list[tuple[str, Tensor]]  # full parameters, under their transformers names


class WeightSyncError(RuntimeError):
    pass


def in_buckets(tensors: Iterable[tuple[str, Tensor]], limit_bytes: float) -> Iterator[Bucket]:
    """Groups tensors into buckets of at most `limit_bytes`. A larger tensor gets a bucket of its own.

    Each bucket is emptied when the next is requested, to free its memory.
    """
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
    """Yields the buckets. Raises on a tensor that is not in `shapes`, and at the end if any has not arrived."""
    missing = set(shapes)
    for bucket in buckets:
        for name, tensor in bucket:
            if shapes.get(name) != tensor.shape:
                raise WeightSyncError(f"The engine has no parameter {name} of shape {list(tensor.shape)}.")
            missing.discard(name)
        yield bucket
    if missing:
        raise WeightSyncError(f"The weight sync left out {', '.join(sorted(missing))}.")
