"""Greedy answers to the held-out prompts."""

from rlcore.data.prompts import PromptSet
from rlcore.rewards.grades import NoGrades
from rlcore.settings.schema import TrainerSettings
from rlcore.types import Metrics, Sampling, Trajectory
from trainer.collector import Collector
from trainer.metrics import validation_metrics


class Validator:
    def __init__(
        self,
        collector: Collector,
        prompts: PromptSet,
        training: Sampling,
        settings: TrainerSettings,
        last_step: int,
    ) -> None:
        self._collector, self._prompts, self._settings, self._last_step = (
            collector,
            prompts,
            settings,
            last_step,
        )
        self._sampling = Sampling(training.max_tokens, temperature=0, stop_ids=training.stop_ids)
        self.answers: dict[int, list[Trajectory]] = {}  # of the first and the latest validation, by step

    def is_due(self, step: int) -> bool:
        every = self._settings.test_freq
        if not len(self._prompts):
            return False
        if step == 0:
            return self._settings.val_before_train
        return every > 0 and (step % every == 0 or step == self._last_step)

    def validate(self, step: int) -> Metrics:
        prompts = {row: self._prompts[row] for row in range(len(self._prompts))}
        try:
            trajectories = self._collector.collect(prompts, 1, self._sampling)
        except NoGrades as error:
            if step == 0:
                raise
            self._collector.warn(f"step {step} has no validation. {error}")  # it is not worth the training so far
            return {}
        self.answers = dict(list(self.answers.items())[:1]) | {step: trajectories}
        return validation_metrics(trajectories)
