"""Answers and grades the held-out prompts."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from rlcore.coded_warning import CodedWarning
from rlcore.data.prompts import PromptSet
from rlcore.rewards.failures import ungraded_sources
from rlcore.rewards.grades import NoGrades
from rlcore.settings.schema import Settings
from rlcore.types import Episode, Images, Metrics
from trainer.evaluation.best_model import HeldOutScore, Validation
from trainer.evaluation.metrics import held_out_score, validation_metrics
from trainer.health.curves import HELD_OUT_KL
from trainer.observability.stopwatch import Stopwatch
from trainer.rollout.collector import Collector
from trainer.rollout.spec import RolloutSpec

logger = logging.getLogger(__name__)

_IMAGE_BYTES_AT_ONCE = 64 * 2**20
_FEWEST_PROMPTS_AT_ONCE = 128
_PROMPTS_THAT_KEEP_FILES = 16  # the report shows some of the first


class Validator:
    """Generates and grades answers to the held-out prompts, with fixed seeds so that only the model varies."""

    def __init__(
        self,
        collector: Collector,
        prompts: PromptSet,
        spec: RolloutSpec,
        record: Callable[[int, Sequence[Episode]], None],
        timed: Stopwatch,
        measure: Callable[[Iterable[Episode]], Metrics],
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
        try:
            with self._timed("testing"):
                episodes = self._collect()
        except NoGrades as error:
            if required or step == 0:
                raise
            # Stopping here would waste the training so far.
            logger.warning(CodedWarning("validation_skipped", f"step {step} has no validation. {error}"))
            sources = {self._prompts.row(row).data_source for row in range(len(self._prompts))}
            return Validation({f"val-aux/{source}/reward/error_share": 1.0 for source in sources}, score=None)
        for source, cause in ungraded_sources(episodes).items():
            logger.warning(
                CodedWarning(
                    "source_ungraded", f"held-out {source} has no metrics: every grade failed, one since {cause}"
                )
            )
        self._record(step, episodes)
        with self._timed("testing"):
            metrics = validation_metrics(episodes) | self._measure(map(self._with_image_files, episodes))
        if HELD_OUT_KL in metrics and not any(episode.grade.applies for episode in episodes):
            return Validation(metrics, HeldOutScore.of_cost(step, "KL", metrics[HELD_OUT_KL]))
        return Validation(metrics, held_out_score(step, episodes))

    def _collect(self) -> list[Episode]:
        """Where the images are many, a part of the prompts is under way at a time, and their files are not kept."""
        prompts = self._prompts
        tasks = ((row, prompts[row]) for row in range(len(prompts)))
        at_once = max(
            _IMAGE_BYTES_AT_ONCE * prompts.rows_in_files // (prompts.image_bytes or 1), _FEWEST_PROMPTS_AT_ONCE
        )
        if len(prompts) <= at_once:
            return self._collector.collect(dict(tasks), self._spec)
        episodes = (episode for group in self._collector.stream(tasks, self._spec, at_once) for episode in group)
        return self._collector.finish(
            [each if each.group < _PROMPTS_THAT_KEEP_FILES else _with_files(each, {}) for each in episodes]
        )

    def _with_image_files(self, episode: Episode) -> Episode:
        if all(image.file for image in episode.task.images):
            return episode
        return _with_files(episode, {image.digest: image.file for image in self._prompts[episode.group].images})


def _with_files(episode: Episode, files: Mapping[str, bytes]) -> Episode:
    """Gives each image its file from `files`, by digest, or else an empty one."""

    def changed(images: Images) -> Images:
        return tuple(replace(image, file=files.get(image.digest, b"")) for image in images)

    rows = [replace(row, images=changed(row.images)) for row in episode.rows]
    return replace(episode, task=replace(episode.task, images=changed(episode.task.images)), rows=rows)


def validation_steps(settings: Settings, last_step: int) -> set[int]:
    """Returns the steps after which the run validates. Step 0 stands for before training."""
    trainer = settings.trainer
    if not settings.data.val_files:
        return set()
    later = {*range(trainer.test_freq, last_step, trainer.test_freq), last_step} if trainer.test_freq > 0 else set()
    if settings.sft.enable:  # as in verl
        later.add(last_step)
    return later | ({0} if trainer.val_before_train else set())
