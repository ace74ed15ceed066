"""Answers the held-out prompts, and keeps the model that does best on them."""

import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from rlcore.data.prompts import PromptSet
from rlcore.rewards.grades import NoGrades
from rlcore.settings.schema import Settings, TrainerSettings
from rlcore.types import Metrics, Sampling
from trainer.collector import Collector
from trainer.recorder import Recorder
from trainer.run_folder import RunFolder, metrics_line
from trainer.stopwatch import Stopwatch
from trainer.validation_metrics import mean_rewards, validation_metrics


def validation_sampling(settings: Settings, stop_ids: frozenset[int]) -> Sampling:
    held_out = settings.actor_rollout_ref.rollout.val_kwargs
    if held_out.greedy:
        return Sampling(settings.validation_tokens, temperature=0, stop_ids=stop_ids)
    return Sampling(settings.validation_tokens, held_out.temperature, held_out.top_p, held_out.top_k, stop_ids=stop_ids)


class Validator:
    """Every validation draws with the same seeds, so that two differ by the model alone."""

    def __init__(
        self,
        collector: Collector,
        prompts: PromptSet,
        sampling: Sampling,
        samples: int,
        recorder: Recorder,
        timed: Stopwatch,
    ) -> None:
        self._collector, self._prompts, self._sampling, self._samples = collector, prompts, sampling, samples
        self._recorder, self._timed = recorder, timed

    def validate(self, step: int) -> Metrics:
        prompts = {row: self._prompts[row] for row in range(len(self._prompts))}
        try:
            with self._timed("testing"):
                trajectories = self._collector.collect(prompts, self._samples, self._sampling, "validation")
        except NoGrades as error:
            if step == 0:
                raise
            self._recorder.console.warn(f"step {step} has no validation. {error}")  # not worth the training so far
            return {}
        self._recorder.record_validation(step, trajectories)
        return validation_metrics(trajectories)


def validation_steps(settings: Settings, last_step: int) -> set[int]:
    trainer = settings.trainer
    if not settings.data.val_files:
        return set()
    later = {*range(trainer.test_freq, last_step, trainer.test_freq), last_step} if trainer.test_freq > 0 else set()
    return later | ({0} if trainer.val_before_train else set())


class BestModel:
    """Goes by the mean over data sources of the held-out reward. Of equals, the earliest stays."""

    def __init__(self, folder: RunFolder, save: Callable[[Path], None], settings: TrainerSettings) -> None:
        self._folder, self._save = folder, save
        self._wanted = settings.save_best and settings.test_freq > 0
        self.step: int | None = None
        self.reward = -math.inf

    def offer(self, step: int, metrics: Metrics) -> None:
        rewards = mean_rewards(metrics).values()
        if self._wanted and rewards and fmean(rewards) > self.reward:
            with self._folder.writing_model("best") as target:
                self._save(target)
                (target / "validation.json").write_text(metrics_line(step, metrics), encoding="utf-8")
            self.step, self.reward = step, fmean(rewards)
