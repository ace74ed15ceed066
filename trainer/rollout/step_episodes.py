"""What the rollout buffer hands to the trainer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from rlcore.algorithms.selection import RewardShaping
from rlcore.batching.batch import Batch
from rlcore.rewards.failures import ungraded_sources
from rlcore.types import Episode, Metrics


@dataclass(frozen=True)
class StepEpisodes:
    """One step's episodes, after reward shaping."""

    trained: list[Episode]  # whole groups, in the order of their tasks
    greedy: list[Episode] = field(default_factory=list)  # one baseline for each of those groups, or none
    metrics: Metrics = field(default_factory=dict)  # about how the groups were selected
    probe: Batch | None = None  # extra samples, used to compare the engine's log-probs with the trainer's
    ungraded: list[Episode] = field(default_factory=list)  # of data sources whose every grade failed
    unscored: list[Episode] = field(default_factory=list)  # to which no reward applies

    @classmethod
    def of(
        cls,
        graded: Sequence[Episode],
        shaping: RewardShaping,
        metrics: Metrics,
        probe: Batch | None,
        needs_rewards: bool = True,
    ) -> Self:
        """Without `needs_rewards`, as in distillation alone, an episode is trained on whatever its grade."""
        shaped = [shaping.apply(episode) for episode in graded]
        failed_sources = ungraded_sources(graded) if needs_rewards else {}
        usable = [episode for episode in shaped if episode.task.data_source not in failed_sources]
        unusable = [episode for episode in shaped if episode.task.data_source in failed_sources]
        sampled = [episode for episode in usable if not episode.greedy]
        return cls(
            trained=[episode for episode in sampled if episode.grade.applies or not needs_rewards],
            greedy=[episode for episode in usable if episode.greedy],
            metrics=metrics,
            probe=probe,
            ungraded=[episode for episode in unusable if not episode.greedy],
            unscored=[episode for episode in sampled if needs_rewards and not episode.grade.applies],
        )

    @property
    def reported(self) -> list[Episode]:
        """The episodes that the step's metrics and its samples file describe, whether or not they are trained on."""
        return [*self.trained, *self.ungraded, *self.unscored]
