"""Saves checkpoints. Training continues during a save if the workers have room for a copy of their state."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path

from rlcore.checkpoint import MODEL_FILES, PASS_RATES, Manifest, Progress
from rlcore.coded_warning import CodedWarning
from rlcore.errors import UserError, WorkersLost, first_line, writing_files
from rlcore.settings.schema.trainer import TrainerSettings
from trainer.background import in_background
from trainer.checkpoints.disk_budget import DiskBudget
from trainer.checkpoints.run_folder import RunFolder
from trainer.checkpoints.schedule import SaveSchedule
from trainer.observability.stopwatch import Stopwatch
from workers.cluster.group import WorkerGroup
from workers.memory.device import GIB
from workers.roles.trainer import Trainer

logger = logging.getLogger(__name__)


class Saver:
    """Writes one checkpoint at a time. If a write fails, the run warns and continues."""

    def __init__(
        self,
        workers: WorkerGroup,
        folder: RunFolder,
        manifest: Manifest,
        save_tokenizer: Callable[[Path], None],
        settings: TrainerSettings,
        timeout_seconds: float,
        schedule: SaveSchedule,
        disk: DiskBudget,
        healthy_steps: Callable[[], set[int]],
        timed: Stopwatch,
    ) -> None:
        """Each checkpoint gets `manifest`, with its own progress and files.

        `healthy_steps` gives the steps that a rollback may return to, whose checkpoints must stay.
        """
        self._workers = workers
        self._folder = folder
        self._store = folder.checkpoints
        self._manifest = manifest
        self._save_tokenizer = save_tokenizer
        self._settings = settings
        self._timeout_seconds = timeout_seconds
        self._schedule = schedule
        self._disk = disk
        self._healthy_steps = healthy_steps
        self._timed = timed
        self._writing: Future[str | None] | None = None

    @contextmanager
    def saving_if_due(self, progress: Progress, is_last: bool) -> Iterator[None]:
        """Surrounds the logging of a finished step, so that a step's metrics reach the disk before its checkpoint."""
        if self._writing and self._writing.done():
            self.wait()  # which reports a save that has failed
        has_checkpoint = bool(self._writing or self._store.steps())
        if self._schedule.end_step(progress.step, has_checkpoint):
            with self._saving(progress, is_last):
                yield
        else:
            yield

    def save_before_exit(self, progress: Progress) -> None:
        """Saves the last completed step of a run that is stopping, and waits for it. Raises if the save fails."""
        if progress.step == 0:
            return
        self.wait()
        if progress.step not in self._store.steps():
            logger.info(f"Saving step {progress.step}.")
            with self._saving(progress, is_last=True):
                pass
            self.wait()
        if progress.step not in self._store.steps():
            raise UserError(f"The run could not save step {progress.step} before it stopped.")
        logger.info(
            f"Saved in {self._store.path(progress.step)}. {self._settings.resuming_command} resumes from there."
        )

    def save_after_error(self, progress: Progress, is_mid_update: bool) -> None:
        """Saves the last completed step if it can. It never raises, so that the run ends with its first error."""
        if not self._schedule.autosaves or progress.step == 0:
            return
        if is_mid_update:
            reason = f"the error came in the middle of the update of step {progress.step + 1}"
        elif not self._workers.is_idle():
            reason = "some workers are still waiting for the one that failed"
        else:
            try:
                self.save_before_exit(progress)
                return
            except Exception as error:
                reason = first_line(error).rstrip(".")
        self.settle()
        steps = self._store.steps()
        last = f"The last checkpoint is of step {steps[-1]}." if steps else "There is no checkpoint."
        logger.warning(CodedWarning("checkpoint_not_written", f"no new checkpoint was written: {reason}. {last}"))

    @contextmanager
    def _saving(self, progress: Progress, is_last: bool) -> Iterator[None]:
        """Stages the state on entry, and starts to write it on exit.

        If the workers save in pieces, they read the live state, so the exit waits until the files are written.
        """
        start = time.monotonic()
        with self._timed("save_checkpoint"):
            self.wait()
            manifest = self._manifest_to_write(progress, is_last)
            can_keep_training = manifest is None or self._workers.call(Trainer.stage_checkpoint)
        yield
        if manifest is None:
            return
        self._writing = in_background(self._write, manifest)
        if not can_keep_training:
            with self._timed("save_checkpoint"):
                self.wait()
        self._schedule.note_save(seconds_waited=time.monotonic() - start)

    def _manifest_to_write(self, progress: Progress, is_last: bool) -> Manifest | None:
        """Chooses the kind of checkpoint. Returns None if the step has one already, or if there is no room for it."""
        step = progress.step
        if step in self._store.steps():
            return None
        recovery = self._schedule.autosaves and not self._schedule.is_regular(step)
        if not (recovery or is_last or self._disk.has_room_for_regular_checkpoint()):
            shortage = f"{self._store.folder} is nearly full, and the rest is reserved for the run's result."
            if not self._schedule.autosaves:
                logger.warning(CodedWarning("disk_nearly_full", f"{shortage} Step {step} gets no checkpoint."))
                return None
            logger.warning(
                CodedWarning(
                    "disk_nearly_full",
                    f"{shortage} Step {step} gets a recovery checkpoint, which the next one replaces.",
                )
            )
            recovery = True
        return self._manifest.model_copy(update={"progress": progress, "recovery": recovery})

    def wait(self) -> None:
        """Waits for the save in progress, and warns if it failed. Raises `WorkersLost` if it hangs."""
        if self._writing:
            if not self._wait_while_growing(self._writing):
                raise WorkersLost(
                    f"the checkpoint's files have not grown for {self._timeout_seconds} s: the disk or a worker hangs."
                )
            failure = self._writing.result()
            self._writing = None
            if failure:
                logger.warning(CodedWarning("checkpoint_failed", failure))

    def settle(self) -> None:
        """Waits for the save in progress and ignores its result, so that nothing writes to the folder afterwards."""
        if self._writing:
            self._wait_while_growing(self._writing)

    def _wait_while_growing(self, writing: Future[str | None]) -> bool:
        """Waits for as long as the checkpoint's files keep growing. Returns whether the write has ended."""
        written = None
        while not wait([writing], self._timeout_seconds).done:
            earlier = written
            written = self._store.unfinished_bytes()
            if written == earlier:
                return False
            logger.info(f"Waiting for a checkpoint, of which {written / GIB:.3g} GiB is written.")
        return True

    def _write(self, manifest: Manifest) -> str | None:
        """Writes and commits a checkpoint, and deletes old ones. Returns a warning if any of that failed."""
        progress = manifest.progress
        free = None
        try:
            with self._store.writing(progress.step) as unfinished:
                try:
                    files = self._workers.call_aside(Trainer.write_checkpoint, unfinished)
                    with writing_files(unfinished):
                        self._save_tokenizer(unfinished / MODEL_FILES)
                        if progress.pass_rates:
                            (unfinished / PASS_RATES).write_bytes(progress.pass_rates)
                    self._folder.metrics.flush()
                    self._store.commit(unfinished, manifest.model_copy(update={"files": files}))
                finally:
                    free = shutil.disk_usage(self._store.folder).free  # before the unfinished files are removed
            self._store.rotate(self._settings.checkpoints_kept, self._folder.protected(self._healthy_steps()))
        except (UserError, OSError) as error:
            cause = "the disk is full" if free is not None and free < 2**20 else first_line(error)
            if progress.step in self._store.steps():
                return f"the checkpoint of step {progress.step} is complete, but the cleanup after it failed: {cause}."
            steps = self._store.steps()
            last = f"The checkpoint of step {steps[-1]} is intact" if steps else "There is no other"
            return f"the checkpoint of step {progress.step} was not written to {self._store.folder}: {cause}. {last}."
        return None
