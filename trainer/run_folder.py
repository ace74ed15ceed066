"""The run folder: everything that a run leaves behind."""

import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from rlcore.checkpoint import Checkpoint, Progress
from rlcore.errors import UserError, writing_files
from rlcore.paths import absolute, flush_to_disk, replace_text
from rlcore.settings.schema import Settings
from rlcore.settings.schema.trainer import TrainerSettings
from rlcore.types import History
from trainer.checkpoints.store import LATEST, CheckpointStore
from trainer.metrics_file import MetricsFile
from trainer.wording import listing

_HEADER = "# rlcore run folder, format "
FORMAT = 1
_MODELS = ("final", "final.partial", "final.replaced", "best", "best.partial", "best.replaced")
_ENTRIES = ("config.yaml", "log.txt", "metrics.jsonl", "tensorboard", LATEST, *_MODELS)
_SAMPLE_KEYS = {"rollouts": "rollout_data_dir", "validation": "validation_data_dir"}


def run_path(trainer: TrainerSettings) -> Path:
    """A validation alone goes inside a training run's folder, and does not take its place."""
    path = absolute(trainer.default_local_dir)
    earlier = _stored_trainer_settings(path)
    trained_here = (earlier and not earlier.get("val_only")) or CheckpointStore(path).steps()
    return path / "val_only" if trainer.val_only and trained_here else path


def check_run_path(trainer: TrainerSettings) -> None:
    """What can be refused before anything starts."""
    path = absolute(trainer.default_local_dir)
    if "working_dir_files" in path.parts and "runtime_resources" in path.parts:
        raise UserError(
            f"trainer.default_local_dir={trainer.default_local_dir} is inside the Ray job's working directory, which "
            "is deleted with the job.\nGive an absolute path, on storage that every node mounts."
        )
    if not (trainer.val_only and trainer.resume_mode == "disable"):
        CheckpointStore(path).refuse_foreign()


class RunFolder:
    """Held by one run at a time. It goes on with the run that is there, or moves that aside."""

    def __init__(
        self,
        settings: Settings,
        warn: Callable[[str], None] = print,
        check: Callable[[Checkpoint], None] = lambda _: None,
    ) -> None:
        """`check` may refuse the checkpoint to start from, and nothing has changed by then."""
        trainer, self._settings, self._warn = settings.trainer, settings, warn
        self.path = run_path(trainer)
        self.log_path, self.checkpoints = self.path / "log.txt", CheckpointStore(self.path)
        self.metrics = MetricsFile(self.path / "metrics.jsonl")
        self._samples, self._damaged = _sample_folders(trainer.model_dump()), list[Path]()
        if len(set(self._samples.values())) < len(self._samples):
            raise UserError("trainer.rollout_data_dir and trainer.validation_data_dir are one folder. Change either.")
        try:
            for folder in (self.path, *self._samples.values()):
                folder.mkdir(parents=True, exist_ok=True)
            self._lock = self._take_lock()
            try:
                self._open(check)
            except UserError:
                os.close(self._lock)
                raise
        except OSError as error:
            raise UserError(f"Cannot write the run folder: {error}. Change trainer.default_local_dir.") from error

    def last_checkpoint(self) -> Checkpoint | None:
        """For a restart."""
        if not self._has_begun:
            return self.start
        checkpoint, self._damaged = self.checkpoints.newest(self._warn)
        return checkpoint or self.start

    def has_finished(self, total_steps: int) -> bool:
        """A final/ is always of the last checkpoint, since `rewind` moves an earlier one aside."""
        at_the_end = self._continues and self.start and self.start.step == total_steps == self.checkpoints.steps()[-1]
        return bool(at_the_end) and (self.path / "final").exists()

    def rewind(self, progress: Progress, keep_best: bool) -> History:
        """Makes the folder that of a run which has come as far as `progress`. Returns the metrics up to there."""
        with writing_files(self.path):
            self.checkpoints.tidy(self._damaged, self._warn)
            self._damaged, self._has_begun = [], True
            if not (best := self.path / "best").exists() and (replaced := self.path / "best.replaced").exists():
                replaced.rename(best)  # a crash came between two renames
            self._set_aside_what_follows(progress.step, keep_best)
            self._write_config()
            return self.metrics.keep_before(progress.step + (progress.unvalidated is None))

    def write_samples(
        self, kind: Literal["rollouts", "validation"], step: int, records: Iterable[dict[str, Any]]
    ) -> None:
        """Samples are not worth a run, so a failure is only told."""
        if kind in self._samples:
            path = self._samples[kind] / f"{step}.jsonl"
            try:
                with path.open("w", encoding="utf-8") as file:
                    file.writelines(json.dumps(record, default=str) + "\n" for record in records)
            except OSError as error:
                self._warn(f"{path} was not written: {error.strerror}.")
                with suppress(OSError):
                    path.unlink()

    @contextmanager
    def writing_model(self, name: Literal["final", "best"]) -> Iterator[Path]:
        """The folder appears only when it is whole, and the one that it replaces goes only then."""
        target, partial, replaced = (self.path / f"{name}{ending}" for ending in ("", ".partial", ".replaced"))
        for leftover in (partial, replaced):
            shutil.rmtree(leftover, ignore_errors=True)
        with writing_files(target):
            yield partial
            for path in partial.rglob("*"):
                flush_to_disk(path)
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

    def _open(self, check: Callable[[Checkpoint], None]) -> None:
        trainer, self.start, self._has_begun = self._settings.trainer, None, False
        if trainer.resume_mode == "resume_path":
            named = absolute(trainer.resume_from_path or "").resolve()
            self.start = self._own_since(trainer.resume_from_path) or Checkpoint.open(named)
        elif trainer.resume_mode == "auto":  # a validation alone reads the training run's
            self.start, self._damaged = CheckpointStore(absolute(trainer.default_local_dir)).newest(self._warn)
        if self.start:
            check(self.start)
        own = self.start if self.start and self.start.path.parent.samefile(self.path) else None
        self.protected = {named} if trainer.resume_mode == "resume_path" else set()
        self._continues = bool(own) and not trainer.val_only
        # wandb cannot take steps back, so going back behind the last checkpoint is a new run there.
        same_run = (
            own and self._continues and (trainer.resume_mode == "auto" or own.step >= max(self.checkpoints.steps()))
        )
        self.run_id = own.manifest.run_id if own and same_run else uuid.uuid4().hex[:12]
        if own and self._continues:
            self.earlier_run = None
            for kind in _SAMPLE_KEYS:
                self._earlier_samples(kind, _stored_trainer_settings(self.path) or own.manifest.settings["trainer"])
        else:
            self.earlier_run = self._move_earlier_run_aside(_model_paths(self._settings))
            self._write_config()

    def _own_since(self, named: str | None) -> Checkpoint | None:
        """The folder's last checkpoint, if it came of resuming from `named`, as after a requeue."""
        with suppress(UserError):
            last, damaged = self.checkpoints.newest(self._warn)
            stored = last.manifest.settings["trainer"] if last else {}
            if (stored.get("resume_mode"), stored.get("resume_from_path")) == ("resume_path", named):
                self._damaged = damaged
                return last
        return None

    def _write_config(self) -> None:
        text = yaml.safe_dump(self._settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        replace_text(self.path / "config.yaml", f"{_HEADER}{FORMAT}\n{text}")

    def _set_aside_what_follows(self, step: int, keep_best: bool) -> None:
        """Later checkpoints, and models that the run would replace, are kept with the record of how they came about."""
        later = [self.checkpoints.path(other) for other in self.checkpoints.steps() if other > step]
        names = ["final"] if keep_best and not later else ["final", "best"]
        if not (moving := [*later, *(path for name in names if (path := self.path / name).exists())]):
            return
        aside = self._new_place_aside()
        for name in ("config.yaml", "metrics.jsonl"):
            if (self.path / name).exists():
                shutil.copy(self.path / name, aside)
        for kind, folder in self._samples.items():
            _move_into(aside / kind, [file for file in _samples_in(folder) if int(file.stem) > step])
        _move_into(aside, moving)
        self.checkpoints.tidy([], self._warn)
        self._warn(
            f"{listing([path.name for path in moving])} moved to {aside}, since the run goes on from step {step}."
        )

    def _new_place_aside(self) -> Path:
        aside = next(p for number in count(1) if not (p := self.path / "earlier" / str(number)).exists())
        aside.mkdir(parents=True)
        return aside

    def _move_earlier_run_aside(self, models: list[Path]) -> Path | None:
        entries = [self.path / name for name in _ENTRIES if (self.path / name).exists()]
        earlier, steps = _stored_trainer_settings(self.path), self.checkpoints.steps()
        if entries and earlier is None and not steps:
            raise UserError(
                f"{self.path} has a {entries[0].name} that no rlcore run wrote. "
                "Set trainer.default_local_dir to another folder."
            )
        entries += sorted(self.path.glob("global_step_*"))
        if own := next((path for path in models for entry in entries if path.is_relative_to(entry.resolve())), None):
            raise UserError(
                f"The model is this run folder's own {own}. "
                "Give the new run its own trainer.experiment_name or trainer.default_local_dir."
            )
        samples = {kind: self._earlier_samples(kind, earlier) for kind in _SAMPLE_KEYS}
        if not entries:
            return None
        aside = self._new_place_aside()
        for kind, files in samples.items():
            _move_into(aside / kind, files)
        for entry in reversed(entries):  # config.yaml goes last, since it marks the rest as a run's
            entry.rename(aside / entry.name)
        return aside

    def _earlier_samples(self, kind: str, earlier: dict[str, Any] | None) -> list[Path]:
        """The files that are to move with the earlier run. Those of any other run are not this one's to touch."""
        ours, inside = self._samples.get(kind), self.path / kind
        theirs = set() if earlier is None else {inside, _sample_folders(earlier).get(kind)}
        if ours not in theirs and _samples_in(ours):
            raise UserError(
                f"{ours} holds the samples of another run. "
                f"Set trainer.{_SAMPLE_KEYS[kind]} to another folder, or to null."
            )
        return _samples_in(ours) or _samples_in(inside)


def _move_into(folder: Path, paths: list[Path]) -> None:
    for path in paths:
        folder.mkdir(exist_ok=True)
        shutil.move(path, folder)


def _model_paths(settings: Settings) -> list[Path]:
    models = [settings.actor_rollout_ref.model, settings.critic.model]
    paths = [path for model in models for path in (model.path, model.lora_adapter_path)]
    return [absolute(path).resolve() for path in paths if path]


def _stored_trainer_settings(folder: Path) -> dict[str, Any] | None:
    """None if no run wrote the folder."""
    try:
        text = (folder / "config.yaml").read_text(encoding="utf-8")
        return dict(yaml.safe_load(text)["trainer"]) if text.startswith(_HEADER) else None
    except (OSError, ValueError, TypeError, KeyError, yaml.YAMLError):
        return None


def _sample_folders(trainer: dict[str, Any]) -> dict[str, Path]:
    kinds = ["validation"] if trainer.get("val_only") else _SAMPLE_KEYS
    return {kind: absolute(folder) for kind in kinds if (folder := trainer.get(_SAMPLE_KEYS[kind]))}


def _samples_in(folder: Path | None) -> list[Path]:
    return [path for path in folder.glob("*.jsonl") if path.stem.isdigit()] if folder else []
