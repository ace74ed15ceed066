"""Answers and grades the held-out prompts."""

import logging
from collections.abc import Callable, Sequence

from rlcore.coded_warning import CodedWarning
from rlcore.data.prompts import PromptSet
from rlcore.rewards.failures import ungraded_sources
from rlcore.rewards.grades import NoGrades
from rlcore.settings.schema import Settings
from rlcore.types import Episode, Metrics
from trainer.evaluation.best_model import HeldOutScore, Validation
from trainer.evaluation.metrics import held_out_score, validation_metrics
from trainer.health.curves import HELD_OUT_KL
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
        record: Callable[[int, Sequence[Episode]], None],
        timed: Stopwatch,
        measure: Callable[[Sequence[Episode]], Metrics],
    ) -> None:
        """`record` gets the step and the episodes of each validation. `measure` adds metrics that need the models."""
        self._measure = measure
        self._collector = collector
        self._prompts = prompts
        self._spec = spec
        self._record = record
        self._timed = timed

    def validate(self, step: int, required: bool = False) -> Validation:
        """Returns the held-out metrics and score.

        If every grade fails, it raises at step 0 or if `required`, and otherwise warns.
        """
        prompts = {row: self._prompts[row] for row in range(len(self._prompts))}
        try:
            with self._timed("testing"):
                episodes = self._collector.collect(prompts, self._spec)
        except NoGrades as error:
            if required or step == 0:
                raise
            # Stopping here would waste the training so far.
            logger.warning(CodedWarning("validation_skipped", f"step {step} has no validation. {error}"))
            sources = {task.data_source for task in prompts.values()}
            return Validation({f"val-aux/{source}/reward/error_share": 1.0 for source in sources}, score=None)
        for source, cause in ungraded_sources(episodes).items():
            logger.warning(
                CodedWarning(
                    "source_ungraded", f"held-out {source} has no metrics: every grade failed, one since {cause}"
                )
            )
        self._record(step, episodes)
        with self._timed("testing"):
            metrics = validation_metrics(episodes) | self._measure(episodes)
        if HELD_OUT_KL in metrics and not any(episode.grade.applies for episode in episodes):
            return Validation(metrics, HeldOutScore.of_cost(step, "KL", metrics[HELD_OUT_KL]))
        return Validation(metrics, held_out_score(step, episodes))


def validation_steps(settings: Settings, last_step: int) -> set[int]:
    """Returns the steps after which the run validates. Step 0 stands for before training."""
    trainer = settings.trainer
    if not settings.data.val_files:
        return set()
    later = {*range(trainer.test_freq, last_step, trainer.test_freq), last_step} if trainer.test_freq > 0 else set()
    if settings.sft.enable:  # as in verl
        later.add(last_step)
    return later | ({0} if trainer.val_before_train else set())
