"""Looks for TRL's fastest settings, one at a time."""

import math
import os
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from benchmarks import peers
from benchmarks.launch import in_new_process
from benchmarks.workloads import Rows, Workload
from rlcore.errors import first_line
from workers.cluster.allocator import allocator_variables

TRIES: dict[str, dict[str, Any]] = {
    "no-recomputation": {"gradient_checkpointing": False},
    "continuous-batching": {"use_transformers_continuous_batching": True},
}


class TrlTrials:
    """A time is the median step's seconds, and NaN if TRL failed."""

    def __init__(self, workload: Workload, model: str, rows: Rows, device: str, dtype: str, folder: Path) -> None:
        self._workload, self._arguments = workload, (workload, model, rows, device, dtype, folder)
        self._best: dict[str, Any] = {}
        self.lines: dict[str, str] = {}  # each trial's result, by its label

    def tune(self, tries: list[str]) -> float:
        """From TRL's defaults, keeps each of `tries` that makes it faster."""
        best = self._time("TRL", {})
        for name in tries:
            seconds = self._time(f"TRL, {name}", tried := self._best | TRIES[name])
            if seconds < best or (math.isnan(best) and not math.isnan(seconds)):
                best, self._best = seconds, tried
        return best

    def time_with_allocator(self) -> float:
        """That of rlcore's CPU workers. It is no setting of TRL's, but its users could set the same variables."""
        with mock.patch.dict(os.environ, allocator_variables()):
            return self._time("TRL, with rlcore's allocator", self._best)

    def _time(self, label: str, settings: dict[str, Any]) -> float:
        workload = self._workload
        prompts = workload.peer_prompts or workload.prompts
        # Scaled up, a part's longest answer counts many times. Continuous batching waits for it once.
        if workload.median and settings.get("use_transformers_continuous_batching"):
            prompts = workload.prompts
        try:
            part = median(in_new_process(peers.time_trl, *self._arguments, prompts, settings)[1:])
        except Exception as error:
            self.lines[label] = f"failed: {type(error).__name__}: {first_line(error)}"
            return math.nan
        seconds = part * workload.prompts / prompts
        scaled = f"  scaled up from {prompts} of {workload.prompts} prompts" * (prompts < workload.prompts)
        self.lines[label] = f"{seconds:9.2f}{scaled}"
        return seconds
