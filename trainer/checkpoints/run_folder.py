"""The run folder, which holds a run's checkpoints, models, metrics and logs."""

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
from rlcore.coded_warning import CodedWarning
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
    """Locks the folder for one run. It resumes the run that is there, or moves that run to earlier/N/."""

    start: Checkpoint | None
    _has_begun: bool

    def __init__(
        self,
        settings: Settings,
        check: Callable[[Checkpoint], None] = lambda _: None,
    ) -> None:
        """`check` may raise to refuse the starting checkpoint. It is called before the folder's run is changed."""
        trainer = settings.trainer
        self._settings = settings
        self.path = run_path(trainer)
        self.log_path = self.path / "log.txt"
        self.checkpoints = CheckpointStore(self.path)
        self.metrics = MetricsFile(self.path / "metrics.jsonl")
        self._samples = sample_folders(trainer.model_dump())
        self._damaged: list[Path] = []
        self._check = check
        self._rejected: dict[Path, str] = {}  # the damage that workers have found, by the checkpoint's resolved path
        self.spare_bytes: Callable[[], float] = lambda: math.inf  # the disk space that samples may use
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
        """Whether this launch resumes the folder's run and has not changed the folder yet."""
        return self._resumes_own_run and not self._has_begun

    def last_checkpoint(self) -> Checkpoint | None:
        """Returns the checkpoint that new workers should load after a restart, or None to start from scratch."""
        if not self._has_begun:
            return self.start
        checkpoint, self._damaged = self.checkpoints.newest(self._open_checkpoint)
        if checkpoint is None and self.start:
            return self._open_checkpoint(self.start.path)
        return checkpoint

    def fall_back(self, checkpoint: Checkpoint, damage: DamagedCheckpoint) -> Checkpoint | None:
        """Chooses another checkpoint after the workers have found `checkpoint` damaged. Raises if none can replace it.

        Nothing in the folder changes here. `rewind` renames the damaged checkpoint once another has loaded.
        """
        self._rejected[checkpoint.path.resolve()] = str(damage)
        if self._has_begun:
            return self.last_checkpoint()
        self._choose_start()
        return self.start

    def roll_back(self, healthy_step: int) -> Checkpoint | None:
        """Returns the last checkpoint at or before `healthy_step`, and archives everything later. best/ stays."""
        kept = max((step for step in self.checkpoints.steps() if step <= healthy_step), default=0)
        # A run that started from trainer.resume_from_path cannot go back further than that checkpoint.
        self.start = next((self._open_checkpoint(path) for path in self._resume_paths if not kept), None)
        with writing_files(self.path):
            self._archive.archive_rollback(self.start.step if self.start else kept)
        return self.last_checkpoint()

    def protected(self, healthy_steps: Collection[int]) -> set[Path]:
        """Returns the checkpoints to keep: `resume_from_path`, and the last one up to each healthy step."""
        steps = self.checkpoints.steps()
        needed = (max((step for step in steps if step <= healthy), default=0) for healthy in healthy_steps)
        return self._resume_paths | {self.checkpoints.path(step).resolve() for step in needed}

    def has_finished(self, total_steps: int) -> bool:
        """Whether the folder's run has reached `total_steps` and written final/.

        final/ always matches the last checkpoint, since `rewind` archives an older one.
        """
        if not (self._resumes_own_run and self.start):
            return False
        return self.start.step == total_steps == self.checkpoints.steps()[-1] and (self.path / "final").exists()

    def rewind(self, progress: Progress, keep_best: bool) -> History:
        """Resets the folder to the state of `progress`, archiving what came later.

        Returns the metrics up to that point.
        """
        with writing_files(self.path):
            self.checkpoints.tidy(self._damaged)
            self._damaged = []
            self._has_begun = True
            self._rejected.clear()  # new checkpoints will have the same paths
            best = self.path / "best"
            replaced = self.path / "best.replaced"
            if not best.exists() and replaced.exists():
                replaced.rename(best)  # a crash came between two renames
            self._archive.archive_after(progress.step, keep_best)
            write_config(self.path, self._settings)
            return self.metrics.keep_before(progress.step + (progress.unvalidated is None))

    def write_samples(
        self, kind: Literal["rollouts", "validation"], step: int, records: Iterable[dict[str, Any]]
    ) -> None:
        """Writes a step's samples, but never into the space reserved for the model. A failure is only a warning."""
        if kind not in self._samples:
            return
        path = self._samples[kind] / f"{step}.jsonl"
        try:
            with path.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(record, default=str) + "\n" for record in records)
            if path.stat().st_dev == self.path.stat().st_dev and self.spare_bytes() < 0:
                raise OSError(errno.ENOSPC, "the rest of the disk is reserved for the model and its checkpoints")
        except OSError as error:
            logger.warning(CodedWarning("samples_not_written", f"{path} was not written: {error.strerror}."))
            with suppress(OSError):
                path.unlink()

    @contextmanager
    def writing_model(self, name: Literal["final", "best"]) -> Iterator[Path]:
        """Yields a temporary folder for a model. Once the model is complete, it replaces final/ or best/."""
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
        self._resume_paths: set[Path] = set()
        if trainer.resume_mode == "resume_path":
            self._resume_paths.add(absolute(trainer.resume_from_path or "").resolve())
        self._choose_start()
        own = self.start if self.start and self.start.path.parent.samefile(self.path) else None
        self._resumes_own_run = bool(own) and not trainer.val_only
        # wandb cannot overwrite steps, so resuming from before the last checkpoint gets a new run id.
        same_run = (
            own
            and self._resumes_own_run
            and (trainer.resume_mode == "auto" or own.step >= max(self.checkpoints.steps()))
        )
        self.run_id = own.manifest.run_id if own and same_run else uuid.uuid4().hex[:12]
        if own and self._resumes_own_run:
            self.earlier_run = None
            for kind in SAMPLE_KEYS:
                self._archive.samples_of(kind, stored_trainer_settings(self.path) or own.manifest.settings["trainer"])
        else:
            if self.start and (stored_trainer_settings(self.path) or self.checkpoints.steps()):
                # The run in this folder moves before any worker starts, and must not move for a damaged checkpoint.
                self.start = self.start.verified()
            self.earlier_run = self._archive.archive_run(self._settings)
            write_config(self.path, self._settings)

    def _choose_start(self) -> None:
        trainer = self._settings.trainer
        self.start = None
        if trainer.resume_mode == "resume_path":
            (named,) = self._resume_paths
            self.start = self._latest_resumed_from(trainer.resume_from_path) or self._open_checkpoint(named)
        elif trainer.resume_mode == "auto":  # a val_only run reads the training run's checkpoints
            store = CheckpointStore(absolute(trainer.default_local_dir))
            self.start, self._damaged = store.newest(self._open_checkpoint)
        if self.start:
            self._check(self.start)

    def _open_checkpoint(self, path: Path) -> Checkpoint:
        """Opens a checkpoint. The workers verify its shards, except under `val_only`, where that happens here."""
        if path.resolve() in self._rejected:
            raise DamagedCheckpoint(self._rejected[path.resolve()])
        return Checkpoint.open(path) if self._settings.trainer.val_only else Checkpoint.open_lazily(path)

    def _latest_resumed_from(self, named: str | None) -> Checkpoint | None:
        """Returns the folder's last checkpoint if its run was itself resumed from `named`, as after a requeued job."""
        try:
            last, damaged = self.checkpoints.newest(self._open_checkpoint)
        except UserError as error:
            logger.warning(CodedWarning("checkpoint_damaged", first_line(error)))
            return None
        stored = last.manifest.settings["trainer"] if last else {}
        if (stored.get("resume_mode"), stored.get("resume_from_path")) == ("resume_path", named):
            self._damaged = damaged
            return last
        return None
