"""The Ray actor that a worker lives in. It owns the device, the process group and the device's thread."""

import asyncio
import inspect
import math
import os
import socket
import sys
import threading
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist

from rlcore.spans import Span, Spans
from workers.cluster import heartbeat
from workers.cluster.devices import Devices, open_device
from workers.cluster.parallel import ParallelDims

_FRAMES_SHOWN = 12


@dataclass(frozen=True)
class WorkerContext:
    """The first argument of a worker's constructor."""

    rank: int
    devices: Devices
    device: torch.device
    device_thread: Executor  # all device work runs here, in order, so that the event loop stays free


@dataclass(frozen=True)
class Status:
    process: int
    address: str
    calls: list[str]  # the methods that are running
    stack: str  # of the device's thread
    seconds_since_beat: float


class Host:
    def __init__(self) -> None:
        self._device_thread = ThreadPoolExecutor(1, thread_name_prefix="device")
        self._listener: socket.socket | None = None
        self._worker: Any = None
        self._calls = Counter[str]()
        self._spans = Spans()
        self._operators: tuple[torch.profiler.profile, Path] | None = None
        self._thread_id = self._device_thread.submit(threading.get_ident).result()

    async def status(self) -> Status:
        stack = "".join(traceback.format_stack(sys._current_frames()[self._thread_id], _FRAMES_SHOWN))
        return Status(
            process=os.getpid(),
            address=ray.util.get_node_ip_address(),
            calls=[name for name, running in self._calls.items() if running > 0],
            stack=stack,
            seconds_since_beat=heartbeat.seconds_since(),
        )

    async def listen(self) -> tuple[str, int]:
        """Opens the ranks' rendezvous. The socket stays open, so no other run can take its port."""
        address = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        return address, self._listener.getsockname()[1]

    async def start(
        self, rank: int, devices: Devices, rendezvous: tuple[str, int], timeout: timedelta, *worker: Any
    ) -> ParallelDims:
        """Joins the process group and builds the worker. `worker` is what builds it, then the arguments.

        Returns the worker's `parallel`, by which the driver divides batches. Without one, each rank has its own rows.
        """

        def build(build_worker: Callable[..., Any], *arguments: Any) -> Any:
            device = open_device(devices.kind)
            cores = int(next(n for n in ray.nodes() if n["NodeID"] == node_id)["Resources"]["CPU"])
            torch.set_num_threads(max(cores // devices.on_node, 1))
            # cuDNN attention builds a new plan for every sequence length, and lengths here rarely repeat.
            torch.backends.cuda.enable_cudnn_sdp(False)
            self._join_ranks(rank, devices.workers, device, rendezvous, timeout)
            return build_worker(WorkerContext(rank, devices, device, self._device_thread), *arguments)

        node_id = ray.get_runtime_context().get_node_id()
        with self._running("start"):
            self._worker = await self._on_device(build, *worker)
        return getattr(self._worker, "parallel", ParallelDims(devices.workers))

    async def call(self, qualified_name: str, *arguments: Any) -> Any:
        method = self._find_method(qualified_name)
        with self._running(method.__name__):
            if inspect.iscoroutinefunction(method):
                return await method(*arguments)
            return await self._on_device(method, *arguments)

    async def stream(self, qualified_name: str, *arguments: Any) -> AsyncIterator[Any]:
        method = self._find_method(qualified_name)
        with self._running(method.__name__):
            async for item in method(*arguments):
                yield item

    async def start_trace(self, operators: Path | None) -> None:
        """Starts recording calls. With `operators`, torch's profiler also runs, and uses that path as a prefix."""
        if operators:
            self._operators = torch.profiler.profile(), Path(f"{operators}_{dist.get_rank()}.json.gz")
            await self._on_device(self._operators[0].start)
        self._spans.start()

    async def stop_trace(self) -> list[Span]:
        spans = self._spans.stop()
        if self._operators:
            profiler, path = self._operators
            self._operators = None
            await self._on_device(profiler.stop)
            await self._on_device(profiler.export_chrome_trace, str(path))
        return spans

    def _find_method(self, qualified_name: str) -> Any:
        """Finds a method such as `Trainer.step` on the worker or on one of its parts."""
        class_name, _, name = qualified_name.rpartition(".")
        for part in (self._worker, *getattr(self._worker, "parts", ())):
            if any(owner.__qualname__ == class_name for owner in type(part).__mro__):
                return getattr(part, name)
        raise TypeError(f"{qualified_name} was called on a worker that has no {class_name}")

    @contextmanager
    def _running(self, name: str) -> Iterator[None]:
        self._calls[name] += 1
        try:
            with self._spans(name):
                yield
        finally:
            self._calls[name] -= 1

    async def _on_device(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._device_thread.submit(function, *arguments))

    def _join_ranks(
        self,
        rank: int,
        workers: int,
        device: torch.device,
        rendezvous: tuple[str, int],
        timeout: timedelta,
    ) -> None:
        if rendezvous[0] == "127.0.0.1":
            loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, loopback)
        # This limits how long a weight broadcast waits for an engine to connect (see workers/weight_sync/group.py),
        # and must end before the other ranks time out. It is set here because torch reads it once, at the first NCCL
        # collective.
        os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(math.ceil(timeout.total_seconds() / 2)))
        listener = self._listener.detach() if self._listener else None
        store = dist.TCPStore(
            *rendezvous, workers, rank == 0, timeout, wait_for_workers=False, master_listen_fd=listener
        )
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=workers, timeout=timeout)
