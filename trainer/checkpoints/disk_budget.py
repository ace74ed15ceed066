"""Keeps room on the run folder's disk for the trained model and for recovery checkpoints. Sizes are in bytes."""

import logging
import shutil

from rlcore.coded_warning import CodedWarning
from rlcore.errors import UserError
from rlcore.settings.schema.trainer import TrainerSettings
from trainer.checkpoints.store import CheckpointStore
from trainer.wording import count
from workers.memory.device import GIB

logger = logging.getLogger(__name__)

_MIB = 2**20
_SMALL_FILES = _MIB  # configs, metrics, the log and the report


class DiskBudget:
    """Regular checkpoints and samples may use only the space that the run does not need for its result."""

    def __init__(
        self,
        store: CheckpointStore,
        settings: TrainerSettings,
        keeps_best: bool,
        checkpoint_bytes: int,
        model_bytes: int,
    ) -> None:
        self._store = store
        self._trainer = settings
        self._checkpoint_bytes = checkpoint_bytes
        self._model_bytes = model_bytes
        self._keeps_best = keeps_best

    def check(self, start_step: int, total_steps: int) -> None:
        """Refuses a run that could not store its result, or the checkpoints that keep its work."""
        free = self._free()
        steps_left = total_steps - start_step
        checkpoints = self._recovery_checkpoints_to_come()
        if self._trainer.save_freq > 0:
            checkpoints = max(checkpoints, 1)
        checkpoints = min(checkpoints, steps_left)
        needed = self._bytes_for_models() + checkpoints * self._checkpoint_bytes
        if free < needed:
            raise UserError(self._describe_shortage(free, needed, checkpoints))
        regular = self._regular_checkpoints_to_come(start_step, total_steps)
        if free < self._bytes_for_models() + regular * self._checkpoint_bytes:
            logger.warning(
                CodedWarning(
                    "disk_too_small",
                    f"a checkpoint takes {_size(self._checkpoint_bytes)}, and {self._store.folder} has {_size(free)} "
                    f"free, which is too little for {regular} more. Once the disk is nearly full, the run keeps no "
                    "further regular checkpoints. Free some space, or lower trainer.max_actor_ckpt_to_keep.",
                )
            )

    def has_room_for_regular_checkpoint(self) -> bool:
        keep = self._trainer.checkpoints_kept
        if keep and len(self._store.regular_steps()) >= keep:  # it will replace the oldest
            return True
        return self.spare_bytes() >= self._checkpoint_bytes

    def spare_bytes(self) -> int:
        """The free space, less what the models and the recovery checkpoints will need."""
        return self._free() - self._bytes_for_models() - self._recovery_checkpoints_to_come() * self._checkpoint_bytes

    def _free(self) -> int:
        return shutil.disk_usage(self._store.folder).free + self._store.unfinished_bytes()

    def _bytes_for_models(self) -> int:
        """A new best/ is written before the old one goes, in the room that final/ takes afterwards."""
        awaits_best = self._keeps_best and not (self._store.folder / "best").exists()
        return (2 if awaits_best else 1) * self._model_bytes + _SMALL_FILES

    def _recovery_checkpoints_to_come(self) -> int:
        """Two exist at once, since the old one is deleted only when the new one is complete."""
        if not self._trainer.autosave_minutes:
            return 0
        return 1 if self._store.recovery_steps() else 2

    def _regular_checkpoints_to_come(self, start_step: int, total_steps: int) -> int:
        every = self._trainer.save_freq
        if every <= 0 or start_step >= total_steps:
            return 0
        saves = -(-total_steps // every) - start_step // every
        keep = self._trainer.checkpoints_kept
        if not keep:
            return saves
        return min(saves, keep + 1 - min(len(self._store.regular_steps()), keep))

    def _describe_shortage(self, free: int, needed: int, checkpoints: int) -> str:
        places = "each of best/ and final/" if self._keeps_best else "final/"
        sizes = f"The model takes {_size(self._model_bytes)} in {places}."
        remedy = "Free some space, or change trainer.default_local_dir."
        if checkpoints:
            sizes += f" A checkpoint takes {_size(self._checkpoint_bytes)}, and the run needs room for "
            sizes += f"{count(checkpoints, 'checkpoint')}."
            keys = ["trainer.autosave_minutes=0"] if self._trainer.autosave_minutes else []
            if self._trainer.save_freq > 0:
                keys.append("trainer.save_freq=-1")
            remedy += f" To train without checkpoints, set {' and '.join(keys)}. A crash then loses all the training."
        return f"{self._store.folder} has {_size(free)} free, and the run needs {_size(needed)}. {sizes}\n{remedy}"


def _size(size: int) -> str:
    return f"{size / GIB:.3g} GiB" if size >= GIB / 10 else f"{size / _MIB:.3g} MiB"
