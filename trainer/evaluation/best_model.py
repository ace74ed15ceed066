"""Keeps the model that does best on the held-out data."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from rlcore.types import Metrics
from trainer.checkpoints.run_folder import RunFolder
from trainer.health.curves import held_out_failure_share, mean_rewards
from trainer.observability.metrics_file import metrics_line

_SCORE_FILE = "score.json"
_METRICS_FILE = "validation.json"


class HeldOutScore(BaseModel):
    """The number by which validations are compared."""

    step: int
    value: float  # higher is better
    failure_share: float = 0.0  # the highest share of failed grades in any data source
    measure: str = "reward"  # or "loss" or "KL", whose negative is the value

    @classmethod
    def of_cost(cls, step: int, measure: str, cost: float) -> "HeldOutScore | None":
        """For a measure of which lower is better. None if it is not finite."""
        return cls(step=step, value=-cost, measure=measure) if math.isfinite(cost) else None

    @property
    def measured(self) -> float:
        return self.value if self.measure == "reward" else -self.value


@dataclass(frozen=True)
class Validation:
    metrics: Metrics
    score: HeldOutScore | None  # None if too many grades failed for it to be compared


class BestModel:
    """Keeps in best/ the model with the highest held-out score. On a tie the earlier model stays."""

    def __init__(self, folder: RunFolder, save: Callable[[Path], None], is_wanted: bool) -> None:
        """If best/ already has a model, its score is the one to beat."""
        self._folder = folder
        self._save = save
        self._is_wanted = is_wanted
        self.score = _stored_score(folder.path / "best")
        self.uncounted = 0  # validations that had no score

    def offer(self, validation: Validation) -> None:
        """Saves the current model to best/ if its `validation` is the best so far."""
        score = validation.score
        if score is None:
            self.uncounted += 1
        elif self._is_wanted and self._is_best(score):
            with self._folder.writing_model("best") as target:
                self._save(target)
                (target / _METRICS_FILE).write_text(metrics_line(score.step, validation.metrics), encoding="utf-8")
                (target / _SCORE_FILE).write_text(score.model_dump_json() + "\n", encoding="utf-8")
            self.score = score

    def _is_best(self, score: HeldOutScore) -> bool:
        return self.score is None or score.measure != self.score.measure or score.value > self.score.value


def _stored_score(best: Path) -> HeldOutScore | None:
    try:
        if (best / _SCORE_FILE).exists():
            return HeldOutScore.model_validate_json((best / _SCORE_FILE).read_bytes())
        return _score_of_format_1(json.loads((best / _METRICS_FILE).read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def _score_of_format_1(metrics: Metrics) -> HeldOutScore | None:
    """Works out the score from validation.json, for a best/ that an earlier release wrote without score.json."""
    rewards = mean_rewards(metrics)
    if not rewards:
        return None
    failure_share = held_out_failure_share(metrics) or 0.0
    return HeldOutScore(step=int(metrics["step"]), value=fmean(rewards.values()), failure_share=failure_share)
