"""What the planner knows of the machines. All sizes are in bytes."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist

from workers.memory.device import DeviceMemory
from workers.memory.planning.host import host_memory_for_run
from workers.model.loading import has_native_bfloat16


@dataclass(frozen=True)
class Hardware:
    """One worker group's devices. Where they differ, each size is the smallest."""

    kind: str  # "cuda" or "cpu"
    workers: int
    workers_per_node: int
    others_on_node: int  # the run's workers in other groups, which share the host's memory
    total: int  # of one device
    free: int  # before any model is loaded. On a CPU, the worker's fixed share
    native_bfloat16: bool
    host: int | None  # what the run may use of one node's memory; None if that is not known

    def width(self, compute_type: str) -> int:
        """The bytes of one number, given a `dtype` setting."""
        return 2 if compute_type == "bfloat16" and self.native_bfloat16 else 4

    @classmethod
    def measure(cls, memory: DeviceMemory, workers_per_node: int) -> Self:
        """Measures the devices and the host. Every rank calls this, and all get the same result."""
        device = memory.device
        dist.all_reduce(torch.zeros(1, device=device))  # NCCL allocates its buffers at the first collective
        free = memory.free_on_gpu() if device.type == "cuda" else memory.spare()
        least = torch.tensor([memory.total(), free, host_memory_for_run(memory.workers_on_node)], device=device)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        total, free, host = least.tolist()
        return cls(
            kind=device.type,
            workers=dist.get_world_size(),
            workers_per_node=workers_per_node,
            others_on_node=memory.workers_on_node - workers_per_node,
            total=total,
            free=free,
            native_bfloat16=has_native_bfloat16(device),
            host=host,
        )
