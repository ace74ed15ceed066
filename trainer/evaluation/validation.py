"""Answers the held-out prompts, and keeps the model that does best on them."""

import json
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from rlcore.data.prompts import PromptSet
from rlcore.rewards.failures import ungraded_sources
from rlcore.rewards.grades import NoGrades
from rlcore.settings.schema import Settings
from rlcore.settings.schema.trainer import TrainerSettings
from rlcore.types import Metrics
from trainer.checkpoints.run_folder import RunFolder
from trainer.evaluation.metrics import validation_metrics
from trainer.health.curves import held_out_failure_share, held_out_reward, mean_rewards
from trainer.observability.metrics_file import metrics_line
from trainer.observability.recorder import Recorder
from trainer.observability.stopwatch import Stopwatch
from trainer.rollout.collector import Collector
from trainer.rollout.spec import RolloutSpec

logger = logging.getLogger(__name__)


class Validator:
    """Generates and grades answers to the held-out prompts, with fixed seeds so that only the model varies."""

    def __init__(
        self,
        collector: Collector,
        prompts: PromptSet,
        spec: RolloutSpec,
        recorder: Recorder,
        timed: Stopwatch,
    ) -> None:
        self._collector = collector
        self._prompts = prompts
        self._spec = spec
        self._recorder = recorder
        self._timed = timed

    def validate(self, step: int, required: bool = False) -> Metrics:
        """Returns the validation metrics.

        If every grade fails, it raises at step 0 or if `required`, and otherwise warns.
        """
        prompts = {row: self._prompts[row] for row in range(len(self._prompts))}
        try:
            with self._timed("testing"):
                episodes = self._collector.collect(prompts, self._spec)
        except NoGrades as error:
            if required or step == 0:
                raise
            logger.warning(f"step {step} has no validation. {error}")  # stopping would waste the training so far
            sources = {task.data_source for task in prompts.values()}
            return {f"val-aux/{source}/reward/error_share": 1.0 for source in sources}
        for source, cause in ungraded_sources(episodes).items():
            logger.warning(f"held-out {source} has no metrics: every grade failed, one since {cause}")
        self._recorder.record_validation(step, episodes)
        return validation_metrics(episodes)


def validation_steps(settings: Settings, last_step: int) -> set[int]:
    """Returns the steps after which the run validates. Step 0 stands for before training."""
    trainer = settings.trainer
    if not settings.data.val_files:
        return set()
    later = {*range(trainer.test_freq, last_step, trainer.test_freq), last_step} if trainer.test_freq > 0 else set()
    return later | ({0} if trainer.val_before_train else set())


class BestModel:
    """Keeps in best/ the model with the highest held-out reward, averaged over data sources.

    On a tie the earlier model stays. A validation with too many failed grades does not count.
    """

    def __init__(self, folder: RunFolder, save: Callable[[Path], None], settings: TrainerSettings) -> None:
        """If best/ already has a model, its reward is the one to beat."""
        self._folder = folder
        self._save = save
        self._wanted = settings.save_best and settings.test_freq > 0
        self.step: int | None = None
        self.reward = -math.inf
        self.failure_share = 0.0
        self.uncounted = 0  # validations with too many failed grades
        with suppress(FileNotFoundError, ValueError):
            metrics = json.loads((folder.path / "best/validation.json").read_bytes())
            self.reward = fmean(mean_rewards(metrics).values())
            self.step = metrics["step"]
            self.failure_share = held_out_failure_share(metrics) or 0.0

    def offer(self, step: int, metrics: Metrics) -> None:
        """Saves the current model to best/ if its validation `metrics` are the best so far."""
        held_out = held_out_reward(metrics)
        if held_out is None:
            self.uncounted += 1
            return
        reward, _ = held_out
        if self._wanted and reward > self.reward:
            with self._folder.writing_model("best") as target:
                self._save(target)
                (target / "validation.json").write_text(metrics_line(step, metrics), encoding="utf-8")
            self.step = step
            self.reward = reward
            self.failure_share = held_out_failure_share(metrics) or 0.0
