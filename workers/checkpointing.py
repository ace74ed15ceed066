"""A worker's share of saving and loading checkpoints."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from rlcore.checkpoint import MODEL_FILES, Checkpoint, StoredFile
from workers.fsdp.export import save_configs
from workers.fsdp.model import ShardedModel
from workers.fsdp.optimizer import ShardedOptimizer
from workers.fsdp.state import State, copy_state, load_state, write_state

_SLOWEST_DISK = timedelta(hours=2)  # that one rank may wait for another's writing


class Checkpointing:
    """`stage` copies the state to host memory. Training may then go on while another thread calls `write`."""

    def __init__(self, trained: Mapping[str, tuple[ShardedModel, ShardedOptimizer]]) -> None:
        self._trained, self._staged = trained, dict[str, State]()
        self._group = dist.new_group(backend="gloo", timeout=_SLOWEST_DISK)

    def stage(self) -> bool:
        self._staged = {role: copy_state(*parts) for role, parts in self._trained.items()}
        return True

    def write(self, folder: Path) -> dict[str, StoredFile]:
        staged, self._staged, files = self._staged, {}, dict[str, StoredFile]()
        for role, state in staged.items():
            files |= write_state(state, folder / role, self._group)
        if dist.get_rank() == 0:
            save_configs(self._trained["actor"][0], folder / MODEL_FILES)
        return files

    def load(self, checkpoint: Checkpoint, roles: list[str]) -> None:
        for role in roles:
            load_state(*self._trained[role], checkpoint.path / role, self._group)
