"""The run folder: everything that a run leaves behind."""

import fcntl
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from rlcore.errors import UserError
from rlcore.paths import absolute
from rlcore.settings.schema import Settings
from rlcore.settings.schema.trainer import TrainerSettings
from rlcore.types import Metrics

_HEADER = "# rlcore run folder, format "
FORMAT = 1
_MODELS = ("final", "final.partial", "best", "best.partial", "best.replaced")
_ENTRIES = ("config.yaml", "log.txt", "metrics.jsonl", "tensorboard", *_MODELS)
_SAMPLE_KEYS = {"rollouts": "rollout_data_dir", "validation": "validation_data_dir"}


def run_path(trainer: TrainerSettings) -> Path:
    """A validation alone goes inside a training run's folder, and does not take its place."""
    path = absolute(trainer.default_local_dir)
    earlier = _stored_trainer_settings(path)
    return path / "val_only" if trainer.val_only and earlier and not earlier.get("val_only") else path


def metrics_line(step: int, metrics: Metrics) -> str:
    finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    return json.dumps({"step": step, **finite}) + "\n"


class RunFolder:
    """Held by one run at a time. What an earlier run left is moved aside, never overwritten."""

    def __init__(self, settings: Settings) -> None:
        trainer = settings.trainer
        self.path = run_path(trainer)
        self.log_path = self.path / "log.txt"
        self._samples = _sample_folders(trainer.model_dump())
        if len(set(self._samples.values())) < len(self._samples):
            raise UserError("trainer.rollout_data_dir and trainer.validation_data_dir are one folder. Change either.")
        try:
            for folder in (self.path, *self._samples.values()):
                folder.mkdir(parents=True, exist_ok=True)
            self._lock = self._take_lock()
            try:
                self.earlier_run = self._move_earlier_run_aside(_model_paths(settings))
            except UserError:
                os.close(self._lock)
                raise
            text = yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
            (self.path / "config.yaml").write_text(f"{_HEADER}{FORMAT}\n{text}", encoding="utf-8")
        except OSError as error:
            raise UserError(f"Cannot write the run folder: {error}. Change trainer.default_local_dir.") from error

    def write_metrics(self, step: int, metrics: Metrics) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(metrics_line(step, metrics))

    def write_samples(
        self, kind: Literal["rollouts", "validation"], step: int, records: Iterable[dict[str, Any]]
    ) -> None:
        if kind in self._samples:
            with (self._samples[kind] / f"{step}.jsonl").open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(record, default=str) + "\n" for record in records)

    @contextmanager
    def writing_model(self, name: Literal["final", "best"]) -> Iterator[Path]:
        """The folder appears only when it is whole, and the one that it replaces goes only then."""
        target, partial, replaced = (self.path / f"{name}{ending}" for ending in ("", ".partial", ".replaced"))
        yield partial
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

    def _move_earlier_run_aside(self, models: list[Path]) -> Path | None:
        entries = [self.path / name for name in _ENTRIES if (self.path / name).exists()]
        earlier = _stored_trainer_settings(self.path)
        if entries and earlier is None:
            raise UserError(
                f"{self.path} has a {entries[0].name} that no rlcore run wrote. "
                "Set trainer.default_local_dir to another folder."
            )
        if own := next((path for path in models for entry in entries if path.is_relative_to(entry.resolve())), None):
            raise UserError(
                f"The model is this run folder's own {own}. "
                "Give the new run its own trainer.experiment_name or trainer.default_local_dir."
            )
        samples = {kind: self._earlier_samples(kind, earlier) for kind in _SAMPLE_KEYS}
        if not entries:
            return None
        aside = next(p for number in count(1) if not (p := self.path / "earlier" / str(number)).exists())
        aside.mkdir(parents=True)
        for kind, files in samples.items():
            for file in files:
                (aside / kind).mkdir(exist_ok=True)
                shutil.move(file, aside / kind)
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
