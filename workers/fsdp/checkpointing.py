"""A worker's share of saving and loading checkpoints."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from datetime import timedelta
from functools import cache, partial
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from rlcore.checkpoint import Checkpoint, StoredFile
from rlcore.errors import UserError
from workers.cluster import heartbeat
from workers.fsdp.export import save_model_files
from workers.fsdp.model import ShardedModel
from workers.fsdp.optimizer import ShardedOptimizer
from workers.fsdp.shard_files import write_shards
from workers.fsdp.state import TrainedState, load_state
from workers.model.storage.untrained import Untrained

_DISK_TIMEOUT = timedelta(hours=2)  # how long one rank waits for another to finish reading or writing


class Checkpointing:
    """A save is `stage` on the device's thread, followed by `write` on another thread.

    By default `stage` copies the whole state to host memory, and training goes on during `write`.
    With `in_pieces`, `write` copies one shard at a time, so the state must not change until it returns.
    """

    def __init__(
        self,
        trained: Mapping[str, tuple[ShardedModel, ShardedOptimizer]],
        untrained: Untrained,
        device_thread: Executor,
        in_pieces: bool = False,
    ) -> None:
        self.in_pieces = in_pieces
        self._trained = trained
        self._untrained = untrained
        self._device_thread = device_thread
        self._staged: dict[str, tuple[Mapping[str, Tensor], Callable[[str], Tensor]]] = {}
        self._group = _disk_group()

    def stage(self) -> bool:
        """Returns whether training may go on while the checkpoint is written."""
        self._staged = {}
        for role, (sharded, optimizer) in self._trained.items():
            sharded.abandon_failed_pass()
            state = TrainedState(sharded, optimizer)
            if self.in_pieces:
                self._staged[role] = (state.tensors, partial(self._copy_on_device_thread, state))
            else:
                copies = {name: state.copy_shard(name) for name in state.tensors}
                self._staged[role] = (state.tensors, copies.pop)
        return not self.in_pieces

    def write(self, folder: Path) -> dict[str, StoredFile]:
        """Returns this rank's shard files, by their paths in the checkpoint."""
        staged = self._staged
        self._staged = {}
        files: dict[str, StoredFile] = {}
        for role, (tensors, get_shard) in staged.items():
            files |= write_shards(tensors, get_shard, folder / role, self._group)
        if dist.get_rank() == 0:
            save_model_files(self._trained["actor"][0], self._untrained, folder)
        return files

    def load(self, checkpoint: Checkpoint, roles: list[str]) -> None:
        """If a file is damaged, every rank raises `DamagedCheckpoint` before any has loaded anything."""
        self._verify(checkpoint)
        for role in roles:
            load_state(*self._trained[role], checkpoint.path / role)

    def _verify(self, checkpoint: Checkpoint) -> None:
        """Each rank hashes its share of the files, and then learns what the others found."""
        own_error = None
        try:
            checkpoint.verify(_files_of_this_rank(checkpoint.unverified), heartbeat.beat)
        except UserError as error:
            own_error = error
        errors: list[UserError | None] = [None] * dist.get_world_size()
        dist.all_gather_object(errors, own_error, group=self._group)
        first_error = next(filter(None, errors), None)
        if first_error:
            raise first_error

    def _copy_on_device_thread(self, state: TrainedState, name: str) -> Tensor:
        """Copies a shard on the device thread, so that it runs between two engine steps and on the same stream."""
        return self._device_thread.submit(state.copy_shard, name).result()


@cache  # a gloo group is never freed, and its thread wakes every few milliseconds
def _disk_group() -> dist.ProcessGroup:
    """The process group for checkpoints, which are written beside the training collectives."""
    return dist.new_group(backend="gloo", timeout=_DISK_TIMEOUT)


def _files_of_this_rank(shard_files: Iterable[str]) -> list[str]:
    """Gives each file to one rank. Without replicas that rank reads it next, and may find it in the page cache."""
    by_role = defaultdict(list)
    for name in sorted(shard_files, key=lambda name: (len(name), name)):  # so that __10_0 comes after __9_0
        by_role[Path(name).parent].append(name)
    return [
        name
        for names in by_role.values()
        for saving_rank, name in enumerate(names)
        if saving_rank * dist.get_world_size() // len(names) == dist.get_rank()
    ]
