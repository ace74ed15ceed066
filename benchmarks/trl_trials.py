"""Looks for TRL's fastest settings, one at a time."""

import math
import os
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import peers
from benchmarks.launch import in_new_process
from benchmarks.workloads import Rows, Workload
from rlcore.errors import first_line
from workers.cluster.allocator import allocator_variables

TRIES: dict[str, dict[str, Any]] = {
    "no-recomputation": {"gradient_checkpointing": False},
    "no-autocast": {"bf16": False},  # its weights have the compute type either way
    # Under autocast, accelerate takes the paged cache that a Llama returns for a tensor, and fails on it.
    "continuous-batching": {"use_transformers_continuous_batching": True, "bf16": False},
}


class TrlTrials:
    """A time is the median step's seconds, infinite if TRL ran out of memory, and NaN if it failed in another way."""

    def __init__(self, workload: Workload, model: str, rows: Rows, device: str, dtype: str, folder: Path) -> None:
        self._workload, self._arguments = workload, (workload, model, rows, device, dtype, folder)
        self._best: dict[str, Any] = {"bf16": dtype == "bfloat16"}
        self.lines: dict[str, str] = {}  # each trial's result, by its label

    def tune(self, tries: list[str]) -> float:
        """From TRL's defaults, keeps each of `tries` that makes it faster. NaN if its best is not known."""
        times = [self._time("TRL", self._best)]
        for name in tries:
            if (tried := self._best | TRIES[name]) == self._best:
                continue
            times.append(self._time(f"TRL, {name}", tried))
            if times[-1] < min(times[:-1]):
                self._best = tried
        return math.nan if any(map(math.isnan, times)) or min(times) == math.inf else min(times)

    def time_with_allocator(self) -> float:
        """Times TRL's best settings with the allocator variables of rlcore's CPU workers."""
        original = dict(os.environ)
        os.environ.update(allocator_variables("cpu"))  # the trial's process inherits them
        try:
            return self._time("TRL, with rlcore's allocator", self._best)
        finally:
            os.environ.clear()
            os.environ.update(original)

    def _time(self, label: str, settings: dict[str, Any]) -> float:
        workload = self._workload
        # A part has fewer rows at once, and its longest answer counts many times. With paging the whole batch fits.
        is_paged = settings.get("use_transformers_continuous_batching")
        prompts = workload.prompts if is_paged else workload.peer_prompts or workload.prompts
        try:
            part = median(in_new_process(peers.time_trl, *self._arguments, prompts, settings)[1:])
        except Exception as error:
            hint = " (see --trl-tries)" * (settings != self._best)
            self.lines[label] = f"failed: {type(error).__name__}: {first_line(error)}{hint}"
            return math.inf if isinstance(error, torch.OutOfMemoryError) else math.nan
        seconds = part * workload.prompts / prompts
        scaled = f"  scaled up from {prompts} of {workload.prompts} prompts" * (prompts < workload.prompts)
        self.lines[label] = f"{seconds:9.2f}{scaled}"
        return seconds
