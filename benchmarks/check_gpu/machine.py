"""The machine's hardware and packages, and what a part or a test requires of them."""

import os
import platform
import shutil
import subprocess
from dataclasses import dataclass
from importlib import metadata

import psutil

GIB = 2**30
PACKAGES = ("torch", "triton", "transformers", "peft", "ray", "vllm", "sglang", "trl", "flash-attn", "wandb")


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float
    compute_capability: str
    native_bfloat16: bool


@dataclass(frozen=True)
class Machine:
    gpus: list[Gpu]
    cpu_cores: int
    host_memory_gib: int
    versions: dict[str, str | None]  # None for what is not installed


@dataclass(frozen=True)
class Requirements:
    """The `gpu` marker takes these fields too, as in `@pytest.mark.gpu(count=2, bfloat16=True)`."""

    count: int = 1
    memory_gib: float = 0
    bfloat16: bool = False

    def skip_reason(self, gpus: list[Gpu]) -> str | None:
        """Returns None if the GPUs meet the requirements. Only the first `count` are used."""
        if len(gpus) < self.count:
            wanted = "a GPU" if self.count == 1 else f"{self.count} GPUs"
            return f"needs {wanted}, and torch sees {len(gpus) or 'none'}"
        for gpu in gpus[: self.count]:
            if gpu.memory_gib < self.memory_gib:
                return f"needs {self.memory_gib:g} GiB of GPU memory, and the {gpu.name} has {gpu.memory_gib:g}"
            if self.bfloat16 and not gpu.native_bfloat16:
                return f"needs native bfloat16, which the {gpu.name} lacks"
        return None


def visible_gpus() -> list[Gpu]:
    import torch  # imported late, so that the process that runs the parts never loads CUDA

    if not torch.cuda.is_available():
        return []
    gpus = []
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        gpu = Gpu(
            name=properties.name,
            memory_gib=round(properties.total_memory / GIB, 1),
            compute_capability=f"{properties.major}.{properties.minor}",
            native_bfloat16=properties.major >= 8,  # Ampere and later
        )
        gpus.append(gpu)
    return gpus


def describe_machine() -> Machine:
    """Call this in a new process: GPU memory that the caller held would count in every measured peak."""
    import torch

    versions = {"python": platform.python_version(), "cuda": torch.version.cuda, "driver": _driver_version()}
    for package in PACKAGES:
        versions[package] = _installed_version(package)
    return Machine(
        gpus=visible_gpus(),
        cpu_cores=len(os.sched_getaffinity(0)),
        host_memory_gib=round(psutil.virtual_memory().total / GIB),
        versions=versions,
    )


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _driver_version() -> str | None:
    if shutil.which("nvidia-smi") is None:
        return None
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    query = subprocess.run(command, capture_output=True, text=True, check=False)
    if query.returncode != 0:
        return None
    return query.stdout.partition("\n")[0] or None
