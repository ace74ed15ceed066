"""How much memory a worker has."""

from dataclasses import dataclass

import psutil
import torch

GIB = 2**30


@dataclass(frozen=True)
class DeviceMemory:
    """One worker's memory."""

    device: torch.device
    workers_on_node: int

    def total(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[1]
        return psutil.virtual_memory().total // self.workers_on_node

    def release(self) -> None:
        """Frees the GPU memory that torch has cached, so that the trainer or the engine can allocate it."""
        if self.device.type == "cuda":
            torch.cuda.ipc_collect()  # an engine may have released an IPC bucket only at the end of a sync
            torch.cuda.empty_cache()

    def free_on_gpu(self) -> int:
        self.release()
        return torch.cuda.mem_get_info(self.device)[0]

    def spare(self) -> int:
        """The bytes that may be allocated now. On a CPU it is a fixed share, so that runs are reproducible."""
        if self.device.type == "cpu":
            return self.total() * 2 // 5
        return self.free_on_gpu() - safety_margin(self.total()) // 2


def safety_margin(total: int) -> int:
    """What a plan leaves free of a GPU, for fragmentation, kernels' workspaces and what the estimates miss.

    A run that fits no other way may use half of it.
    """
    return max(total // 10, 2 * GIB)
