"""The most memory that a worker held in each phase of a step."""

import resource
from contextlib import suppress
from pathlib import Path

import torch

from rlcore.types import Metrics
from workers.memory.device import GIB


class Peaks:
    def __init__(self, device: torch.device, planned: dict[str, int]) -> None:
        """`planned` has the memory plan's bytes for each phase, which are reported beside the measured ones."""
        self._device = device
        self._peaks: dict[str, int] = {}
        self.planned = planned
        self._phase: str | None = None

    def enter(self, phase: str | None) -> None:
        """Ends the current phase and starts `phase`. Call it before the current phase's memory is released."""
        if phase != self._phase:
            peak = self._read_and_reset()
            if self._phase:
                self._peaks[self._phase] = max(peak, self._peaks.get(self._phase, 0))
            self._phase = phase

    def take(self) -> Metrics:
        """Returns the metrics of the phases that have ended since the last call."""
        peaks = self._peaks
        self._peaks = {}
        measured = {f"perf/peak_memory_gb/{phase}": peak / GIB for phase, peak in peaks.items()}
        planned = {f"perf/planned_memory_gb/{p}": size / GIB for p, size in self.planned.items() if p in peaks}
        return measured | planned

    def _read_and_reset(self) -> int:
        if self._device.type == "cuda":
            _, peak = gpu_usage(self._device)
            torch.cuda.reset_peak_memory_stats()
            return peak
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        with suppress(OSError):  # a sandbox may lack the file, and the metric is then the peak so far
            Path("/proc/self/clear_refs").write_text("5")
        return peak


def gpu_usage(device: torch.device) -> tuple[int, int]:
    """The bytes in use now, and the most since the phase began. Blocks that PyTorch only caches are not in use."""
    free, total = torch.cuda.mem_get_info(device)
    outside_torch = total - free - torch.cuda.memory_reserved()  # the CUDA context, and an engine's processes
    return torch.cuda.memory_allocated() + outside_torch, torch.cuda.max_memory_allocated() + outside_torch
