"""Saves checkpoints, while training goes on if the workers have room for a copy of their state."""

import shutil
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from rlcore.checkpoint import MODEL_FILES, Manifest, Progress
from rlcore.errors import UserError, WorkersLost, first_line, writing_files
from rlcore.settings.schema import Settings
from trainer.background import in_background
from trainer.console import Console
from trainer.run_folder import RunFolder
from trainer.stopwatch import Stopwatch
from workers.cluster.group import WorkerGroup
from workers.memory.device import GIB
from workers.training import TrainingWorker


class Saver:
    """One save is under way at a time. One that the disk refuses is told of, and the run goes on."""

    def __init__(
        self,
        workers: WorkerGroup,
        folder: RunFolder,
        manifest: Manifest,
        tokenizer: Any,
        settings: Settings,
        total_steps: int,
        console: Console,
        timed: Stopwatch,
    ) -> None:
        """Each checkpoint gets `manifest`, with its own progress and files."""
        self._workers, self._folder, self._store, self._manifest = workers, folder, folder.checkpoints, manifest
        self._tokenizer, self._settings, self._total_steps = tokenizer, settings.trainer, total_steps
        self._console, self._timed, self._patience = console, timed, settings.actor_rollout_ref.nccl_timeout
        self._writing: Future[str | None] | None = None

    def check_room(self, start: int) -> None:
        size, free = self._workers.call(TrainingWorker.checkpoint_bytes), shutil.disk_usage(self._store.folder).free
        every, keep = self._settings.save_freq, self._settings.checkpoints_kept
        if every <= 0 or start >= self._total_steps:
            return
        have = f"A checkpoint takes {size / GIB:.3g} GiB, and {self._store.folder} has {free / GIB:.3g} GiB free"
        if free < size:
            raise UserError(f"{have}.\nFree some, or change trainer.default_local_dir.")
        saves = -(-self._total_steps // every) - start // every
        most = min(saves, keep + 1 - min(len(self._store.steps()), keep)) if keep else saves
        if free < most * size:
            self._console.warn(f"{have}, which is too little for {most} more. Lower trainer.max_actor_ckpt_to_keep.")

    def is_due(self, step: int) -> bool:
        """A run that has any checkpoint gets one at its end, so that the same command does not redo its last steps."""
        every, last = self._settings.save_freq, step == self._total_steps
        return step > 0 and ((every > 0 and (step % every == 0 or last)) or (last and bool(self._store.steps())))

    @contextmanager
    def saving(self, progress: Progress) -> Iterator[None]:
        """The state is staged on entry and written from the exit on, so a step's metrics precede its checkpoint.

        If the workers save in pieces, they read the live state, and the exit waits until the files are written.
        """
        with self._timed("save_checkpoint"):
            self.wait()
            needed = progress.step not in self._store.steps()
            if needed:
                may_go_on = self._workers.call(TrainingWorker.stage_checkpoint)
        yield
        if needed:
            self._writing = in_background(self._write, progress)
            if not may_go_on:
                with self._timed("save_checkpoint"):
                    self.wait()

    def save_before_exit(self, progress: Progress) -> None:
        if progress.step == 0:
            return
        self._console.say(f"Saving step {progress.step}.")
        with self.saving(progress):
            pass
        self.wait()
        if progress.step not in self._store.steps():
            raise UserError(f"The run was told to stop, and could not save step {progress.step}.")
        self._console.say(
            f"Saved in {self._store.path(progress.step)}. {self._settings.resuming_command} goes on from there."
        )

    def wait(self) -> None:
        if self._writing:
            if not self._has_ended(self._writing):
                raise WorkersLost(
                    f"the checkpoint's files have not grown for {self._patience} s: the disk or a worker hangs."
                )
            fault, self._writing = self._writing.result(), None
            if fault:
                self._console.warn(fault)

    def poll(self) -> None:
        """Tells of a save that has failed, without waiting for one."""
        if self._writing and self._writing.done():
            self.wait()

    def settle(self) -> None:
        """Waits, whatever comes of it, so that nothing touches the folder after this."""
        if self._writing:
            self._has_ended(self._writing)

    def _has_ended(self, writing: Future[str | None]) -> bool:
        """Waits for as long as the files grow."""
        written = None
        while not wait([writing], self._patience).done:
            earlier, written = written, self._store.unfinished_bytes()
            if written == earlier:
                return False
            self._console.say(f"Waiting for a checkpoint, of which {written / GIB:.3g} GiB is written.")
        return True

    def _write(self, progress: Progress) -> str | None:
        """Returns what kept the checkpoint from being written."""
        free = None
        try:
            with self._store.writing(progress.step) as unfinished:
                try:
                    files = self._workers.call_aside(TrainingWorker.write_checkpoint, unfinished)
                    with writing_files(unfinished):
                        self._tokenizer.save_pretrained(unfinished / MODEL_FILES)
                    self._folder.metrics.flush()
                    self._store.commit(
                        unfinished, self._manifest.model_copy(update={"progress": progress, "files": files})
                    )
                finally:
                    free = shutil.disk_usage(self._store.folder).free  # before the unfinished files go
            self._store.rotate(self._settings.checkpoints_kept, self._folder.protected())
        except (UserError, OSError) as error:
            cause = "the disk is full" if free is not None and free < 2**20 else first_line(error)
            if progress.step in self._store.steps():
                return f"the checkpoint of step {progress.step} is whole, but the folder was not tidied: {cause}."
            last = f"That of step {steps[-1]} is whole" if (steps := self._store.steps()) else "There is no other"
            return f"the checkpoint of step {progress.step} was not written to {self._store.folder}: {cause}. {last}."
        return None
