"""A node's host memory: how much a run may use, and how much it needs. All sizes are in bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from workers.memory.device import GIB

# Estimates of what processes take with PyTorch, CUDA's libraries and compiled kernels loaded.
DRIVER_BYTES = 2 * GIB  # with Ray and the reward processes
WORKER_BYTES = 3 * GIB
EXTERNAL_ENGINE_BYTES = 4 * GIB  # for each of its GPUs
# Ray kills workers once a node has used 95% of its memory.
_RAYS_RESERVE = 0.05


@dataclass(frozen=True)
class HostPlan:
    """The host memory of the node that needs the most, by purpose."""

    processes: int
    offloaded: int  # pinned, for the whole run
    loading: int  # the most at start-up, before the optimizer has any state
    export: int  # one rank has the whole model while it writes best/ or final/
    kept_sets: int  # of a step of full-length responses, while the actor is updated on them
    checkpoint_copy: int  # the copy that lets training continue during a save
    checkpoint_piece: int  # what a save or a resume holds at once otherwise
    available: int | None  # None if the machine is not known

    @property
    def least(self) -> int:
        """Without a copy of the checkpoint, a save, an export and an update never overlap."""
        largest = max(self.export, self.checkpoint_piece, self.kept_sets)
        return self.processes + max(self.loading, self.offloaded + largest)

    @property
    def with_background_saves(self) -> int:
        beside_save = self.offloaded + max(self.export, self.kept_sets)
        return self.processes + max(self.loading, beside_save + self.checkpoint_copy)

    @property
    def fits(self) -> bool:
        return self.available is None or self.least <= self.available

    @property
    def saves_in_pieces(self) -> bool:
        return self.available is not None and self.with_background_saves > self.available


def host_memory_for_run(workers_on_node: int) -> int:
    """The host memory that the run may use, including what it already holds. Call it in a new worker."""
    memory = psutil.virtual_memory()
    limit = min([memory.total, *cgroup_limits()])
    own = DRIVER_BYTES + workers_on_node * psutil.Process().memory_info().rss
    return min(memory.available + own, limit) - int(_RAYS_RESERVE * limit)


def cgroup_limits(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """The limits that a container or a Slurm job puts on this process, in version 1 or 2 of cgroups."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            file = root / controllers / folder / name
            limit = file.read_text().strip() if file.is_file() else ""
            if limit.isdigit():
                yield int(limit)
