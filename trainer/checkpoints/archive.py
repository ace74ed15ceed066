"""Moves what a run would overwrite to earlier/N/ in its folder."""

import logging
import shutil
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from rlcore.coded_warning import CodedWarning
from rlcore.errors import UserError
from rlcore.paths import absolute
from rlcore.settings.schema import Settings
from trainer.checkpoints.run_layout import SAMPLE_KEYS, sample_folders, stored_trainer_settings
from trainer.checkpoints.store import LATEST, CheckpointStore
from trainer.health.finding import FINDINGS
from trainer.observability.answers import ANSWERS
from trainer.observability.pass_rate_files import PASS_RATES_CSV, UNSOLVED
from trainer.wording import listing

logger = logging.getLogger(__name__)

_MODELS = ("final", "final.partial", "final.replaced", "best", "best.partial", "best.replaced")
_ENTRIES = (
    "config.yaml",
    "log.txt",
    "metrics.jsonl",
    "tensorboard",
    LATEST,
    FINDINGS,
    ANSWERS,
    PASS_RATES_CSV,
    UNSOLVED,
    "report.html",
    "profile",
    *_MODELS,
)


class RunArchive:
    def __init__(self, path: Path, samples: Mapping[str, Path]) -> None:
        """`samples` maps "rollouts" and "validation" to the folders that this run writes them to."""
        self._path = path
        self._samples = samples
        self._checkpoints = CheckpointStore(path)

    def archive_after(self, step: int, keep_best: bool) -> None:
        """Archives the checkpoints after `step`, the models that the run would replace, and a copy of the metrics."""
        later = self._checkpoints_after(step)
        names = ["final"] if keep_best and not later else ["final", "best"]
        moving = later + [self._path / name for name in names if (self._path / name).exists()]
        if moving:
            target = self._move(step, moving)
            logger.warning(
                CodedWarning(
                    "files_archived",
                    f"{listing([path.name for path in moving])} moved to {target}, "
                    f"since the run resumes from step {step}.",
                )
            )

    def archive_rollback(self, step: int) -> None:
        """Archives the checkpoints and samples after `step`, which a rollback discards."""
        target = self._move(step, self._checkpoints_after(step))
        logger.warning(
            CodedWarning("rolled_back", f"the run goes back to step {step}. What came after is in {target}.")
        )

    def _checkpoints_after(self, step: int) -> list[Path]:
        return [self._checkpoints.path(other) for other in self._checkpoints.steps() if other > step]

    def _move(self, step: int, moving: list[Path]) -> Path:
        target = self._new_archive_folder()
        for name in ("config.yaml", "metrics.jsonl", FINDINGS):
            if (self._path / name).exists():
                shutil.copy(self._path / name, target)
        for kind, folder in self._samples.items():
            _move_into(target / kind, [file for file in _samples_in(folder) if int(file.stem) > step])
        _move_into(target, moving)
        self._checkpoints.tidy([])
        return target

    def _new_archive_folder(self) -> Path:
        candidates = (self._path / "earlier" / str(number) for number in count(1))
        target = next(path for path in candidates if not path.exists())
        target.mkdir(parents=True)
        return target

    def archive_run(self, settings: Settings) -> Path | None:
        """Archives the whole earlier run in this folder. Returns where it went, or None if there was none."""
        models = _model_paths(settings)
        entries = [self._path / name for name in _ENTRIES if (self._path / name).exists()]
        earlier = stored_trainer_settings(self._path)
        steps = self._checkpoints.steps()
        if entries and earlier is None and not steps:
            raise UserError(
                f"{self._path} has a {entries[0].name} that no rlcore run wrote. "
                "Set trainer.default_local_dir to another folder."
            )
        entries += sorted(self._path.glob("global_step_*"))
        own = next((path for path in models for entry in entries if path.is_relative_to(entry.resolve())), None)
        if own or self._path.resolve() in models:
            raise UserError(
                f"The model is this run folder's own {own or 'result'}. "
                "Give the new run its own trainer.experiment_name or trainer.default_local_dir."
            )
        samples = {kind: self.samples_of(kind, earlier) for kind in SAMPLE_KEYS}
        if not entries:
            return None
        target = self._new_archive_folder()
        for kind, files in samples.items():
            _move_into(target / kind, files)
        for entry in reversed(entries):  # config.yaml goes last, since it marks the rest as a run's
            entry.rename(target / entry.name)
        return target

    def samples_of(self, kind: str, earlier: dict[str, Any] | None) -> list[Path]:
        """Returns the sample files of the earlier run in this folder. Raises if the samples belong to another run."""
        ours = self._samples.get(kind)
        inside = self._path / kind
        theirs = set() if earlier is None else {inside, sample_folders(earlier).get(kind)}
        if ours not in theirs and _samples_in(ours):
            raise UserError(
                f"{ours} holds the samples of another run. "
                f"Set trainer.{SAMPLE_KEYS[kind]} to another folder, or to null."
            )
        return _samples_in(ours) or _samples_in(inside)


def _move_into(folder: Path, paths: list[Path]) -> None:
    for path in paths:
        folder.mkdir(exist_ok=True)
        shutil.move(path, folder)


def _model_paths(settings: Settings) -> list[Path]:
    models = [settings.actor_rollout_ref.model, settings.critic.model]
    paths = [path for model in models for path in (model.path, model.lora_adapter_path)]
    paths += [teacher.model_path for teacher in settings.distillation.teachers.values()]
    return [absolute(path).resolve() for path in paths if path]


def _samples_in(folder: Path | None) -> list[Path]:
    return [path for path in folder.glob("*.jsonl") if path.stem.isdigit()] if folder else []
