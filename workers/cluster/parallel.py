"""How a worker group's ranks divide the work."""

from dataclasses import dataclass
from functools import cache

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@dataclass(frozen=True)
class ParallelDims:
    """The parallel sizes of one worker group, and its meshes. The driver and each worker hold the same record.

    Ask it for a data-parallel rank or size, and do not assume that those are the process rank and the world size.
    """

    world_size: int
    # This many neighbouring ranks get the same rows. It is a multiple of each model's own sequence-parallel size.
    sequence_parallel_size: int = 1

    @property
    def data_parallel_size(self) -> int:
        """The number of parts into which a batch is divided."""
        return self.world_size // self.sequence_parallel_size

    def data_parallel_rank(self, rank: int) -> int:
        """Which part of a batch the process `rank` gets."""
        return rank // self.sequence_parallel_size

    def sequence_ranks(self, device_type: str, size: int) -> ProcessGroup:
        """The `size` neighbouring ranks, this one among them, that share a sequence. Every rank must call this."""
        return _sequence_ranks(device_type, self.world_size // size, size)

    def fsdp_mesh(self, device_type: str, shards: int) -> DeviceMesh:
        """The mesh that divides each parameter among `shards` ranks. Every rank must call this."""
        return _mesh(device_type, self.world_size // shards, shards)


@cache  # each new mesh would open process groups of its own
def _mesh(device_type: str, replicas: int, shards: int) -> DeviceMesh:
    if replicas == 1:
        return init_device_mesh(device_type, (shards,), mesh_dim_names=("shard",))
    return init_device_mesh(device_type, (replicas, shards), mesh_dim_names=("replica", "shard"))


@cache
def _sequence_ranks(device_type: str, groups: int, size: int) -> ProcessGroup:
    """A process group of their own, so that attention does not queue behind FSDP's prefetches and reductions."""
    mesh = init_device_mesh(device_type, (groups, size), mesh_dim_names=("data", "sequence"))
    return mesh.get_group("sequence")
