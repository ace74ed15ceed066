"""Decides which devices a run uses, and says why a GPU cannot be one of them."""

import os
import shutil
import subprocess
from dataclasses import dataclass

import ray
import torch

from rlcore.errors import UserError, first_line
from rlcore.settings.schema.trainer import TrainerSettings
from workers.cluster.connection import is_on_cluster

_OR_CPU = "To train on the CPU instead, set trainer.device=cpu."
_INSTALL = "Install a torch build that suits the GPU and its driver (https://pytorch.org/get-started/locally)."


@dataclass(frozen=True)
class Devices:
    kind: str  # "cpu" or "cuda"
    nodes: int
    per_node: int
    others_on_node: int = 0  # the run's workers in other groups, which share the cores and the host's memory
    first_on_node: int = 0  # the index of this group's first worker among all workers on the node

    @property
    def workers(self) -> int:
        return self.nodes * self.per_node

    @property
    def on_node(self) -> int:
        return self.per_node + self.others_on_node

    def part(self, nodes: int, per_node: int, first: int) -> "Devices":
        """A subset of these devices, starting at worker `first`."""
        return Devices(self.kind, nodes, per_node, self.per_node - per_node, first % self.per_node)


def choose_devices(settings: TrainerSettings) -> Devices:
    """Picks the run's devices once Ray is connected. A cluster may still grow, so its size is not checked here."""
    local = not is_on_cluster()
    if local and settings.nnodes > 1:
        raise UserError(
            f"trainer.nnodes is {settings.nnodes}, but RAY_ADDRESS is not set, so there is only this machine.\n"
            "Set RAY_ADDRESS to the cluster's head, or set trainer.nnodes=1."
        )
    if settings.device == "cpu":
        gpus = 0
    elif local:
        gpus = usable_local_gpus(required=settings.device == "cuda")
    else:
        gpus = int(max(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]))
    kind = "cuda" if gpus or settings.device == "cuda" else "cpu"
    per_node = settings.n_gpus_per_node or max(gpus, 1)
    if local and kind == "cuda" and per_node > gpus:
        raise UserError(
            f"trainer.n_gpus_per_node is {per_node}, but this machine has {gpus}. Lower it, or leave it unset."
        )
    return Devices(kind, settings.nnodes, per_node)


def usable_local_gpus(required: bool) -> int:
    """Counts the GPUs that torch can use. An unusable one is an error, not a silent fallback to the CPU."""
    if torch.cuda.is_available():
        return torch.cuda.device_count()
    installed = _installed_gpus()
    if torch.version.cuda is None:
        cause = f"the installed torch {torch.__version__} was built without CUDA"
    else:
        cause = f"the installed torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}"
    if installed:
        raise UserError(f"This machine has a GPU ({installed[0]}), but {cause}.\n{_INSTALL} {_OR_CPU}")
    if required:
        raise UserError(
            f"trainer.device is cuda, but no GPU is visible, and {cause}.\n"
            f"Check nvidia-smi and CUDA_VISIBLE_DEVICES. {_OR_CPU}"
        )
    return 0


def open_device(kind: str) -> torch.device:
    """Initialises and checks a worker's device. Ray makes one GPU visible to each worker."""
    if kind == "cpu":
        return torch.device("cpu")
    try:
        torch.cuda.set_device(0)
        torch.ones(1, device="cuda").add(1).item()  # fails on a GPU that this build has no kernels for
    except (RuntimeError, AssertionError, AttributeError) as error:  # the last two come from a CPU build
        raise UserError(
            f"A worker cannot use its GPU with torch {torch.__version__}: {first_line(error)}\n{_INSTALL} {_OR_CPU}"
        ) from error
    _require_triton()
    return torch.device("cuda", 0)


def _require_triton() -> None:
    try:
        from triton.runtime import driver

        driver.active.get_current_device()  # builds a small C module on first use
    except (ImportError, RuntimeError, OSError, subprocess.CalledProcessError) as error:
        raise UserError(
            f"Triton cannot build GPU kernels here: {first_line(error)}\n"
            "It needs a C compiler and Python's headers. On Debian or Ubuntu: apt install gcc python3-dev."
        ) from error


def _installed_gpus() -> list[str]:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or shutil.which("nvidia-smi") is None:
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return [line.partition(" (UUID")[0] for line in listing.splitlines() if line.startswith("GPU ")]
