"""Moves what a run would overwrite to earlier/N/ in its folder."""

import logging
import shutil
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from rlcore.errors import UserError
from rlcore.paths import absolute
from rlcore.settings.schema import Settings
from trainer.checkpoints.run_layout import SAMPLE_KEYS, sample_folders, stored_trainer_settings
from trainer.checkpoints.store import LATEST, CheckpointStore
from trainer.health.finding import FINDINGS
from trainer.observability.answers import ANSWERS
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
    "report.html",
    "profile",
    *_MODELS,
)


class RunArchive:
    def __init__(self, path: Path, samples: Mapping[str, Path]) -> None:
        """`samples` has this run's folders for them, by kind."""
        self._path = path
        self._samples = samples
        self._checkpoints = CheckpointStore(path)

    def what_follows(self, step: int, keep_best: bool) -> None:
        """Later checkpoints, and models that the run would replace, are kept with the record of how they came about."""
        names = ["final"] if keep_best and not self._after(step) else ["final", "best"]
        if moving := [*self._after(step), *(path for name in names if (path := self._path / name).exists())]:
            aside = self._move(step, moving)
            logger.warning(
                f"{listing([path.name for path in moving])} moved to {aside}, since the run goes on from step {step}."
            )

    def undone_steps(self, step: int) -> None:
        aside = self._move(step, self._after(step))
        logger.warning(f"the run goes back to step {step}. What came after is in {aside}.")

    def _after(self, step: int) -> list[Path]:
        return [self._checkpoints.path(other) for other in self._checkpoints.steps() if other > step]

    def _move(self, step: int, moving: list[Path]) -> Path:
        aside = self._new_place()
        for name in ("config.yaml", "metrics.jsonl", FINDINGS):
            if (self._path / name).exists():
                shutil.copy(self._path / name, aside)
        for kind, folder in self._samples.items():
            _move_into(aside / kind, [file for file in _samples_in(folder) if int(file.stem) > step])
        _move_into(aside, moving)
        self._checkpoints.tidy([])
        return aside

    def _new_place(self) -> Path:
        aside = next(p for number in count(1) if not (p := self._path / "earlier" / str(number)).exists())
        aside.mkdir(parents=True)
        return aside

    def whole_run(self, settings: Settings) -> Path | None:
        models = _model_paths(settings)
        entries = [self._path / name for name in _ENTRIES if (self._path / name).exists()]
        earlier, steps = stored_trainer_settings(self._path), self._checkpoints.steps()
        if entries and earlier is None and not steps:
            raise UserError(
                f"{self._path} has a {entries[0].name} that no rlcore run wrote. "
                "Set trainer.default_local_dir to another folder."
            )
        entries += sorted(self._path.glob("global_step_*"))
        if own := next((path for path in models for entry in entries if path.is_relative_to(entry.resolve())), None):
            raise UserError(
                f"The model is this run folder's own {own}. "
                "Give the new run its own trainer.experiment_name or trainer.default_local_dir."
            )
        samples = {kind: self.samples_of(kind, earlier) for kind in SAMPLE_KEYS}
        if not entries:
            return None
        aside = self._new_place()
        for kind, files in samples.items():
            _move_into(aside / kind, files)
        for entry in reversed(entries):  # config.yaml goes last, since it marks the rest as a run's
            entry.rename(aside / entry.name)
        return aside

    def samples_of(self, kind: str, earlier: dict[str, Any] | None) -> list[Path]:
        """The files that are to move with the earlier run. Those of any other run are not this one's to touch."""
        ours, inside = self._samples.get(kind), self._path / kind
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
    return [absolute(path).resolve() for path in paths if path]


def _samples_in(folder: Path | None) -> list[Path]:
    return [path for path in folder.glob("*.jsonl") if path.stem.isdigit()] if folder else []
