"""The run folder: everything that a run leaves behind."""

import errno
import fcntl
import json
import logging
import math
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Self

from rlcore.checkpoint import Checkpoint, DamagedCheckpoint, Progress
from rlcore.errors import UserError, first_line, writing_files
from rlcore.paths import absolute, flush_to_disk
from rlcore.settings.schema import Settings
from rlcore.types import History
from trainer.checkpoints.archive import RunArchive
from trainer.checkpoints.run_layout import SAMPLE_KEYS, run_path, sample_folders, stored_trainer_settings, write_config
from trainer.checkpoints.store import CheckpointStore
from trainer.observability.metrics_file import MetricsFile

logger = logging.getLogger(__name__)


class RunFolder:
    """Held by one run at a time. It goes on with the run that is there, or moves that aside."""

    start: Checkpoint | None
    _has_begun: bool

    def __init__(
        self,
        settings: Settings,
        check: Callable[[Checkpoint], None] = lambda _: None,
    ) -> None:
        """`check` may refuse the checkpoint to start from, and nothing has changed by then."""
        trainer = settings.trainer
        self._settings = settings
        self.path = run_path(trainer)
        self.log_path, self.checkpoints = self.path / "log.txt", CheckpointStore(self.path)
        self.metrics = MetricsFile(self.path / "metrics.jsonl")
        self._samples, self._damaged = sample_folders(trainer.model_dump()), list[Path]()
        self._check = check
        self._rejected: dict[Path, str] = {}  # the damage that workers have found, by the checkpoint's resolved path
        self.spare_bytes: Callable[[], float] = lambda: math.inf  # the room that the run's result leaves for samples
        self._archive = RunArchive(self.path, self._samples)
        if len(set(self._samples.values())) < len(self._samples):
            raise UserError("trainer.rollout_data_dir and trainer.validation_data_dir are one folder. Change either.")
        try:
            for folder in (self.path, *self._samples.values()):
                folder.mkdir(parents=True, exist_ok=True)
            self._lock = self._take_lock()
            try:
                self._open()
            except UserError:
                os.close(self._lock)
                raise
        except OSError as error:
            raise UserError(f"Cannot write the run folder: {error}. Change trainer.default_local_dir.") from error

    @property
    def is_untouched(self) -> bool:
        """Whether it is still as the run that this one resumes left it."""
        return self._continues and not self._has_begun

    def last_checkpoint(self) -> Checkpoint | None:
        """For a restart."""
        if not self._has_begun:
            return self.start
        checkpoint, self._damaged = self.checkpoints.newest(self._open_checkpoint)
        if checkpoint is None and self.start:
            return self._open_checkpoint(self.start.path)
        return checkpoint

    def fall_back(self, checkpoint: Checkpoint, damage: DamagedCheckpoint) -> Checkpoint | None:
        """Chooses again, after the workers have found `checkpoint` damaged. Raises if no other may take its place.

        Nothing in the folder changes here. `rewind` renames the damaged checkpoint once another has loaded.
        """
        self._rejected[checkpoint.path.resolve()] = str(damage)
        if self._has_begun:
            return self.last_checkpoint()
        self._choose_start()
        return self.start

    def roll_back(self, sound_step: int) -> Checkpoint | None:
        """Sets aside what came after the last checkpoint up to `sound_step`, and returns that. best/ stays."""
        kept = max((step for step in self.checkpoints.steps() if step <= sound_step), default=0)
        # Nothing is known of the run before a checkpoint that the launch names, so that is as far back as it goes.
        self.start = next((self._open_checkpoint(path) for path in self._named if not kept), None)
        with writing_files(self.path):
            self._archive.undone_steps(self.start.step if self.start else kept)
        return self.last_checkpoint()

    def protected(self, sound_steps: Collection[int]) -> set[Path]:
        """The checkpoints that rotation must leave: one that the launch names, and the last up to each sound step."""
        steps = self.checkpoints.steps()
        needed = (max((step for step in steps if step <= sound), default=0) for sound in sound_steps)
        return self._named | {self.checkpoints.path(step).resolve() for step in needed}

    def has_finished(self, total_steps: int) -> bool:
        """A final/ is always of the last checkpoint, since `rewind` moves an earlier one aside."""
        at_the_end = self._continues and self.start and self.start.step == total_steps == self.checkpoints.steps()[-1]
        return bool(at_the_end) and (self.path / "final").exists()

    def rewind(self, progress: Progress, keep_best: bool) -> History:
        """Makes the folder that of a run which has come as far as `progress`. Returns the metrics up to there."""
        with writing_files(self.path):
            self.checkpoints.tidy(self._damaged)
            self._damaged, self._has_begun = [], True
            self._rejected.clear()  # new checkpoints will have the same paths
            if not (best := self.path / "best").exists() and (replaced := self.path / "best.replaced").exists():
                replaced.rename(best)  # a crash came between two renames
            self._archive.what_follows(progress.step, keep_best)
            write_config(self.path, self._settings)
            return self.metrics.keep_before(progress.step + (progress.unvalidated is None))

    def write_samples(
        self, kind: Literal["rollouts", "validation"], step: int, records: Iterable[dict[str, Any]]
    ) -> None:
        """Samples are not worth a run, so a failure is only a warning, and they never take the result's room."""
        if kind not in self._samples:
            return
        path = self._samples[kind] / f"{step}.jsonl"
        try:
            with path.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(record, default=str) + "\n" for record in records)
            if path.stat().st_dev == self.path.stat().st_dev and self.spare_bytes() < 0:
                raise OSError(errno.ENOSPC, "the rest of the disk is reserved for the model and its checkpoints")
        except OSError as error:
            logger.warning(f"{path} was not written: {error.strerror}.")
            with suppress(OSError):
                path.unlink()

    @contextmanager
    def writing_model(self, name: Literal["final", "best"]) -> Iterator[Path]:
        """The folder appears only when it is whole, and the one that it replaces goes only then."""
        target, partial, replaced = (self.path / f"{name}{ending}" for ending in ("", ".partial", ".replaced"))
        for leftover in (partial, replaced):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            with writing_files(target):
                yield partial
                for path in partial.rglob("*"):
                    flush_to_disk(path)
        except Exception:
            shutil.rmtree(partial, ignore_errors=True)  # a checkpoint may need the room
            raise
        if target.exists():
            target.rename(replaced)
        partial.rename(target)
        shutil.rmtree(replaced, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._lock)

    def _take_lock(self) -> int:
        lock = os.open(self.path / ".lock", os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise UserError(
                f"Another run is writing to {self.path}. Give this one its own trainer.experiment_name "
                "or trainer.default_local_dir."
            ) from None
        return lock

    def _open(self) -> None:
        trainer = self._settings.trainer
        self._has_begun = False
        self._named: set[Path] = set()
        if trainer.resume_mode == "resume_path":
            self._named.add(absolute(trainer.resume_from_path or "").resolve())
        self._choose_start()
        own = self.start if self.start and self.start.path.parent.samefile(self.path) else None
        self._continues = bool(own) and not trainer.val_only
        # wandb cannot take steps back, so going back behind the last checkpoint is a new run there.
        same_run = (
            own and self._continues and (trainer.resume_mode == "auto" or own.step >= max(self.checkpoints.steps()))
        )
        self.run_id = own.manifest.run_id if own and same_run else uuid.uuid4().hex[:12]
        if own and self._continues:
            self.earlier_run = None
            for kind in SAMPLE_KEYS:
                self._archive.samples_of(kind, stored_trainer_settings(self.path) or own.manifest.settings["trainer"])
        else:
            if self.start and (stored_trainer_settings(self.path) or self.checkpoints.steps()):
                # The run in this folder moves before any worker starts, and must not move for a damaged checkpoint.
                self.start = self.start.verified()
            self.earlier_run = self._archive.whole_run(self._settings)
            write_config(self.path, self._settings)

    def _choose_start(self) -> None:
        trainer = self._settings.trainer
        self.start = None
        if trainer.resume_mode == "resume_path":
            (named,) = self._named
            self.start = self._own_since(trainer.resume_from_path) or self._open_checkpoint(named)
        elif trainer.resume_mode == "auto":  # a validation alone reads the training run's
            store = CheckpointStore(absolute(trainer.default_local_dir))
            self.start, self._damaged = store.newest(self._open_checkpoint)
        if self.start:
            self._check(self.start)

    def _open_checkpoint(self, path: Path) -> Checkpoint:
        """Leaves the shard files for the workers to hash, except under val_only, where each reads all of them."""
        if path.resolve() in self._rejected:
            raise DamagedCheckpoint(self._rejected[path.resolve()])
        return Checkpoint.open(path) if self._settings.trainer.val_only else Checkpoint.open_lazily(path)

    def _own_since(self, named: str | None) -> Checkpoint | None:
        """The folder's last checkpoint, if it came of resuming from `named`, as after a requeue."""
        try:
            last, damaged = self.checkpoints.newest(self._open_checkpoint)
        except UserError as error:
            logger.warning(first_line(error))
            return None
        stored = last.manifest.settings["trainer"] if last else {}
        if (stored.get("resume_mode"), stored.get("resume_from_path")) == ("resume_path", named):
            self._damaged = damaged
            return last
        return None
