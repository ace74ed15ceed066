"""The checkpoints of one run folder. A checkpoint gets its `global_step_N` name only once it is complete."""

import logging
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from rlcore.checkpoint import (
    CHECKPOINT_NAME,
    MANIFEST,
    Checkpoint,
    DamagedCheckpoint,
    Manifest,
    checkpoint_steps,
    describe_file,
    is_ours,
    not_ours,
)
from rlcore.coded_warning import CodedWarning
from rlcore.errors import UserError
from rlcore.paths import flush_to_disk, replace_text

logger = logging.getLogger(__name__)

LATEST = "latest_checkpointed_iteration.txt"
_UNFINISHED = ".partial"  # being written, or being deleted


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"global_step_{step}"

    def steps(self) -> list[int]:
        return checkpoint_steps(self.folder)

    def refuse_foreign(self) -> None:
        """Raises if the folder has a checkpoint that rlcore did not write."""
        for path in self.folder.glob("global_step_*"):
            if CHECKPOINT_NAME.fullmatch(path.name) and not is_ours(path):
                raise UserError(not_ours(path))

    def newest(
        self, open_checkpoint: Callable[[Path], Checkpoint] = Checkpoint.open
    ) -> tuple[Checkpoint | None, list[Path]]:
        """Returns the last checkpoint that opens, and the damaged ones after it. It is an error if all are damaged."""
        errors: dict[Path, str] = {}
        for step in reversed(self.steps()):
            try:
                checkpoint = open_checkpoint(self.path(step))
            except DamagedCheckpoint as error:
                errors[self.path(step)] = str(error)
                continue
            for message in errors.values():
                logger.warning(
                    CodedWarning("checkpoint_damaged", f"{message} Falling back to the checkpoint of step {step}.")
                )
            return checkpoint, list(errors)
        if errors:
            remedy = "No checkpoint is intact. Restore one, or start over with trainer.resume_mode=disable."
            raise UserError("\n".join([*errors.values(), remedy]))
        return None, []

    def tidy(self, damaged: Collection[Path]) -> None:
        """Renames the `damaged` checkpoints and deletes unfinished ones, so that later saves can use their names."""
        for path in damaged:
            candidates = (path.with_name(f"{path.name}.damaged-{number}") for number in count(1))
            path.rename(next(candidate for candidate in candidates if not candidate.exists()))
        for path in self.folder.glob(f"global_step_*{_UNFINISHED}"):
            logger.warning(CodedWarning("checkpoint_unfinished", f"{path.name} was never finished, and is removed."))
            shutil.rmtree(path, ignore_errors=True)
        self._point_to_latest()

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yields a temporary folder to fill and `commit`. It is removed if it was not committed."""
        unfinished = self.folder / f"global_step_{step}{_UNFINISHED}"
        try:
            unfinished.mkdir(exist_ok=True)
            yield unfinished
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)

    def unfinished_bytes(self) -> int:
        total = 0
        for path in self.folder.glob(f"global_step_*{_UNFINISHED}/*/*"):
            with suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    def commit(self, unfinished: Path, manifest: Manifest) -> None:
        """Writes the manifest, flushes the files to disk, and gives the folder its final name.

        `manifest` lists the files that the workers have written and flushed. The remaining files are added to it here.
        """
        paths = {path.relative_to(unfinished).as_posix(): path for path in unfinished.rglob("*") if path.is_file()}
        small = {name: path for name, path in paths.items() if name not in manifest.files}
        files = manifest.files | {name: describe_file(path) for name, path in small.items()}
        complete = manifest.model_copy(update={"files": dict(sorted(files.items()))})
        (unfinished / MANIFEST).write_text(complete.to_json(), encoding="utf-8")
        for path in {*small.values(), unfinished / MANIFEST, *(path.parent for path in paths.values()), unfinished}:
            flush_to_disk(path)
        unfinished.rename(self.path(manifest.progress.step))
        flush_to_disk(self.folder)
        self._point_to_latest()

    def recovery_steps(self) -> list[int]:
        """The steps of the recovery checkpoints, in ascending order."""
        return [step for step in self.steps() if self._is_recovery(step)]

    def regular_steps(self) -> list[int]:
        """The steps of the other checkpoints, in ascending order."""
        return [step for step in self.steps() if not self._is_recovery(step)]

    def rotate(self, keep: int | None, protected: Collection[Path]) -> None:
        """Deletes each recovery checkpoint that has a newer checkpoint, and all but the last `keep` regular ones."""
        newest = max(self.steps(), default=0)
        outdated = [step for step in self.recovery_steps() if step < newest]
        if keep:
            outdated += self.regular_steps()[:-keep]
        for path in map(self.path, outdated):
            if path.resolve() not in protected:
                shutil.rmtree(path.rename(path.with_name(path.name + _UNFINISHED)), ignore_errors=True)

    def _is_recovery(self, step: int) -> bool:
        try:
            return Manifest.model_validate_json((self.path(step) / MANIFEST).read_bytes()).recovery
        except (OSError, ValueError):  # a checkpoint of unknown kind must not be deleted early
            return False

    def _point_to_latest(self) -> None:
        """Writes the last step to a text file for the user's scripts. A resume uses the folder names instead."""
        if steps := self.steps():
            replace_text(self.folder / LATEST, str(steps[-1]))
        else:
            (self.folder / LATEST).unlink(missing_ok=True)
