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
from typing import Any, Self

import yaml

from rlcore.errors import UserError
from rlcore.paths import absolute
from rlcore.settings.schema import Settings
from rlcore.types import Metrics

_HEADER = "# rlcore run folder, format "
FORMAT = 1
_ENTRIES = ("config.yaml", "log.txt", "metrics.jsonl", "final", "final.partial")


class RunFolder:
    """Held by one run at a time. What an earlier run left is moved aside, never overwritten."""

    def __init__(self, settings: Settings) -> None:
        trainer = settings.trainer
        self.path = absolute(trainer.default_local_dir)
        self._dumps = absolute(trainer.rollout_data_dir) if trainer.rollout_data_dir else None
        self.log_path, self.final_path = self.path / "log.txt", self.path / "final"
        try:
            for folder in filter(None, (self.path, self._dumps)):
                folder.mkdir(parents=True, exist_ok=True)
            self._lock = self._take_lock()
            self.earlier_run = self._move_earlier_run_aside(settings.actor_rollout_ref.model.path)
            text = yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
            (self.path / "config.yaml").write_text(f"{_HEADER}{FORMAT}\n{text}", encoding="utf-8")
        except OSError as error:
            raise UserError(f"Cannot write the run folder: {error}. Change trainer.default_local_dir.") from error

    def write_metrics(self, step: int, metrics: Metrics) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
            file.write(json.dumps({"step": step, **finite}) + "\n")

    def write_samples(self, step: int, records: Iterable[dict[str, Any]]) -> None:
        if self._dumps:
            with (self._dumps / f"{step}.jsonl").open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(record, default=str) + "\n" for record in records)

    @contextmanager
    def writing_final(self) -> Iterator[Path]:
        """`final/` appears only when it is whole."""
        partial = self.path / "final.partial"
        yield partial
        partial.rename(self.final_path)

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

    def _move_earlier_run_aside(self, model_path: str | None) -> Path | None:
        entries = [self.path / name for name in _ENTRIES if (self.path / name).exists()]
        config = self.path / "config.yaml"
        if entries and not (config.is_file() and config.read_bytes().startswith(_HEADER.encode())):
            raise UserError(
                f"{self.path} has a {entries[0].name} that no rlcore run wrote. "
                "Set trainer.default_local_dir to another folder."
            )
        if model_path and absolute(model_path).resolve() == self.final_path.resolve():
            raise UserError(
                f"The model is this run folder's own {self.final_path}. "
                "Give the new run its own trainer.experiment_name or trainer.default_local_dir."
            )
        dumps = self._earlier_dumps(config if entries else None)
        if not entries:
            return None
        aside = next(p for number in count(1) if not (p := self.path / "earlier" / str(number)).exists())
        aside.mkdir(parents=True)
        for dump in dumps:
            (aside / "rollouts").mkdir(exist_ok=True)
            shutil.move(dump, aside / "rollouts")
        for entry in reversed(entries):  # config.yaml goes last, since it marks the rest as a run's
            entry.rename(aside / entry.name)
        return aside

    def _earlier_dumps(self, config: Path | None) -> list[Path]:
        """The samples that are to move with the earlier run. Those of any other run are not this one's to touch."""
        named = config and yaml.safe_load(config.read_text(encoding="utf-8"))["trainer"]["rollout_data_dir"]
        folders = {self.path / "rollouts", absolute(named) if named else None} if config else set()
        if self._dumps not in folders and _dumps_in(self._dumps):
            raise UserError(
                f"{self._dumps} holds the samples of another run. "
                "Set trainer.rollout_data_dir to another folder, or to null."
            )
        return _dumps_in(self._dumps) or _dumps_in(self.path / "rollouts")


def _dumps_in(folder: Path | None) -> list[Path]:
    return [path for path in folder.glob("*.jsonl") if path.stem.isdigit()] if folder else []
