"""Carries weights from a rank of the trainer to the workers of one engine, over NCCL or gloo.

Each engine has a process group of its own for this, so its death fails no other's broadcast.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from workers.weights import Bucket

_CONNECTING = timedelta(seconds=30)


@dataclass(frozen=True)
class LinkAddress:
    name: str
    meeting_point: tuple[str, int]  # that of the engine's own ranks
    receivers: int


class Link:
    """The sender is rank 0. A bucket is three broadcasts: its header's size, its header, and its tensors end to end."""

    def __init__(self, address: LinkAddress, rank: int, device: torch.device, timeout_seconds: float) -> None:
        timeout, self._device = timedelta(seconds=timeout_seconds), device
        store = dist.TCPStore(*address.meeting_point, is_master=False, timeout=_CONNECTING)
        store.set_timeout(timeout)
        members = dist.PrefixStore(address.name, store), rank, address.receivers + 1
        self._group: Any
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._group = dist.ProcessGroupNCCL(*members, options)
        else:
            self._group = dist.ProcessGroupGloo(*members, timeout)

    def send(self, messages: Sequence[Tensor]) -> None:
        """`messages` come from `messages_for`."""
        for message in messages:
            self._broadcast(message)

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        """Each parameter whole, until the sender's empty bucket."""
        while size := int(self._take(1, torch.int64)):
            type_name, shapes = json.loads(self._take(size, torch.uint8).cpu().numpy().tobytes())
            dtype = getattr(torch, type_name)
            sizes = [math.prod(shape) for shape in shapes.values()]
            for (name, shape), flat in zip(shapes.items(), self._take(sum(sizes), dtype).split(sizes), strict=True):
                yield name, flat.view(shape)

    def close(self) -> None:
        self._group.abort()

    def _take(self, count: int, dtype: torch.dtype) -> Tensor:
        """[count]"""
        self._broadcast(message := torch.empty(count, dtype=dtype, device=self._device))
        return message

    def _broadcast(self, message: Tensor) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        self._group.broadcast([message], options).wait()


def messages_for(bucket: Bucket, device: torch.device) -> list[Tensor]:
    """Each [any]. An empty bucket ends a sync."""
    if not bucket:
        return [torch.zeros(1, dtype=torch.int64, device=device)]
    type_name = str(bucket[0][1].dtype).removeprefix("torch.")
    header = bytearray(json.dumps([type_name, {name: tensor.shape for name, tensor in bucket}]).encode())
    return [
        torch.tensor([len(header)], device=device),
        torch.frombuffer(header, dtype=torch.uint8).to(device),
        torch.cat([tensor.flatten() for _, tensor in bucket]),
    ]
