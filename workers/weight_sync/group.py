"""Carries weights from a rank of the trainer to the workers of one engine, over NCCL or gloo.

Each engine has a process group of its own for this, so one engine's death does not affect the others.
"""

import json
import math
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.patching import environment_variables
from workers.weight_sync.buckets import Bucket

_CONNECT_TIMEOUT = timedelta(seconds=30)
_POLL_SECONDS = 0.001


@dataclass(frozen=True)
class WeightSyncAddress:
    name: str
    rendezvous: tuple[str, int]  # that of the engine's own ranks
    receivers: int


class WeightSyncGroup:
    """The sender is rank 0. A bucket is three broadcasts: its header's size, its header, and its tensors end to end.

    Every broadcast blocks until it has finished. If it fails or times out, or if the engine dies, the group closes
    itself and raises a `RuntimeError`. The process and its other process groups are not affected.
    """

    def __init__(self, address: WeightSyncAddress, rank: int, device: torch.device, timeout_seconds: float) -> None:
        self._device = device
        self._timeout_seconds = timeout_seconds
        # NCCL does not notice that a peer on the same node has died. This idle connection does: it ends with the
        # engine's first worker, which the driver kills when any part of the engine is lost.
        try:
            self._engine_socket = socket.create_connection(address.rendezvous, _CONNECT_TIMEOUT.total_seconds())
        except OSError as error:
            raise dist.DistNetworkError(f"Cannot connect to the engine: {error}") from error
        self._engine_socket.settimeout(_POLL_SECONDS)
        try:
            self._group = _new_group(address, rank, device, timedelta(seconds=timeout_seconds))
        except RuntimeError:
            self._engine_socket.close()
            raise

    def send(self, messages: Sequence[Tensor]) -> None:
        """Broadcasts one bucket, given the result of `messages_for`."""
        for message in messages:
            self._broadcast(message)

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        """Yields each full parameter with its name, until the sender sends an empty bucket."""
        while size := int(self._receive_message(1, torch.int64)):
            type_name, shapes = json.loads(self._receive_message(size, torch.uint8).cpu().numpy().tobytes())
            dtype = getattr(torch, type_name)
            sizes = [math.prod(shape) for shape in shapes.values()]
            tensors = self._receive_message(sum(sizes), dtype).split(sizes)
            for (name, shape), flat in zip(shapes.items(), tensors, strict=True):
                yield name, flat.view(shape)

    def close(self) -> None:
        self._engine_socket.close()
        self._group.abort()

    def _receive_message(self, count: int, dtype: torch.dtype) -> Tensor:
        """Receives one broadcast: [count]."""
        message = torch.empty(count, dtype=dtype, device=self._device)
        self._broadcast(message)
        return message

    def _broadcast(self, message: Tensor) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        try:
            self._wait_for(self._group.broadcast([message], options))
        except RuntimeError:
            self.close()  # or NCCL's kernel would keep running on the GPU
            raise

    def _wait_for(self, work: dist.Work) -> None:
        deadline = time.monotonic() + self._timeout_seconds
        while not work.is_completed():
            if self._engine_has_died() and not work.is_completed():
                raise dist.DistNetworkError("The engine died during the weight broadcast.")
            if time.monotonic() > deadline:
                raise dist.DistBackendError(f"The weight broadcast timed out after {self._timeout_seconds:g} s.")
        work.wait()  # raises the broadcast's error, if it had one

    def _engine_has_died(self) -> bool:
        """Whether the engine's socket has closed. This waits `_POLL_SECONDS` if the engine is alive."""
        try:
            return not self._engine_socket.recv(1)
        except TimeoutError:
            return False
        except OSError:
            return True


def _new_group(address: WeightSyncAddress, rank: int, device: torch.device, timeout: timedelta) -> Any:
    engine_store = dist.TCPStore(*address.rendezvous, is_master=False, timeout=_CONNECT_TIMEOUT)
    engine_store.set_timeout(timeout)
    store = dist.PrefixStore(address.name, engine_store)
    size = address.receivers + 1
    if device.type != "cuda":
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    # The first broadcast creates the communicator. A blocking one would wait forever for a dead peer, and could
    # not be aborted. A nonblocking one gives up after TORCH_NCCL_NONBLOCKING_TIMEOUT, which `Host` sets.
    options.config.blocking = 0
    with _without_nccl_watchdog():
        return dist.ProcessGroupNCCL(store, rank, size, options)


def _without_nccl_watchdog() -> AbstractContextManager[None]:
    """An NCCL group created in here has no watchdog thread, which would end the process when a collective fails.

    torch has no option for this. It reads the variable in each group's constructor, so other groups keep theirs.
    """
    return environment_variables(TORCH_NCCL_BLOCKING_WAIT="1")


def messages_for(bucket: Bucket, device: torch.device) -> list[Tensor]:
    """Encodes a bucket as the flat tensors to broadcast. An empty bucket ends a sync."""
    if not bucket:
        return [torch.zeros(1, dtype=torch.int64, device=device)]
    type_name = str(bucket[0][1].dtype).removeprefix("torch.")
    header = bytearray(json.dumps([type_name, {name: tensor.shape for name, tensor in bucket}]).encode())
    return [
        torch.tensor([len(header)], device=device),
        torch.frombuffer(header, dtype=torch.uint8).to(device),
        torch.cat([tensor.flatten() for _, tensor in bucket]),
    ]
