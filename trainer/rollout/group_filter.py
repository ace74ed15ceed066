"""DAPO's dynamic sampling: a group whose rewards tie is rejected, and the next task takes its place at once."""

import logging
from collections.abc import Sequence
from itertools import chain
from statistics import fmean
from typing import Self

from rlcore.algorithms.selection import RewardShaping, ties
from rlcore.coded_warning import CodedWarning
from rlcore.errors import UserError
from rlcore.rewards.failures import failure_share, require_a_grade, settle_failures
from rlcore.settings.schema import Settings
from rlcore.settings.schema.algorithm import FilterSettings
from rlcore.types import Episode, Group, Metrics
from trainer.health.curves import FAILURE_SHARE
from trainer.health.failed_grades import beside_reward

logger = logging.getLogger(__name__)

# A step with no limit on sampling gives up after this many rounds of only ties, and at least this many groups.
_MOST_TIED_ROUNDS = 20
_MOST_TIED_GROUPS = 256
# A step that has some useful groups already treats the reward as broken after this many ungraded groups in a row.
_MOST_UNGRADED_GROUPS = 32


class GroupFilter:
    """Says which groups to reject, and keeps count for the coming step. Switched off, it rejects none."""

    def __init__(
        self,
        options: FilterSettings,
        batch_size: int,
        round_size: int,
        shaping: RewardShaping,
        failure_score: float | None,
    ) -> None:
        """`batch_size` is the groups that a step needs, and `round_size` those that a filter samples in one round."""
        self._is_on = options.enable
        self._metric = options.metric
        self._batch_size = batch_size
        self._shaping = shaping
        self._failure_score = failure_score
        self.at_once = round_size if options.enable else batch_size
        self.most_sampled: int | None = None  # for one step
        if options.enable and options.max_num_gen_batches > 0:
            self.most_sampled = options.max_num_gen_batches * self.at_once
        self._rejected: list[Episode] = []
        self._rejected_groups = 0
        self._streak: list[Group] = []  # the groups that were rejected since the last useful one

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            options=settings.algorithm.filter_groups,
            batch_size=settings.data.train_batch_size,
            round_size=settings.data.gen_batch_size or settings.data.train_batch_size,
            shaping=RewardShaping.of(settings),
            failure_score=settings.reward.failure_score,
        )

    def rejects(self, group: Group) -> bool:
        if self._is_on and ties(group, self._metric, self._shaping):
            return True
        self._streak = []
        return False

    def count_rejected(self, group: Group, has_useful_group: bool) -> None:
        """Raises if there is little hope of filling the step, because every grade fails or every group ties."""
        self._rejected += group
        self._rejected_groups += 1
        self._streak.append(group)
        if not has_useful_group and self._rejected_groups >= self._batch_size:
            require_a_grade(self._rejected)
        enough = max(self._batch_size, _MOST_UNGRADED_GROUPS)
        if len(self._streak) % enough == 0:
            require_a_grade(list(chain(*self._streak[-enough:])))
        if not self.most_sampled and len(self._streak) >= max(_MOST_TIED_ROUNDS * self.at_once, _MOST_TIED_GROUPS):
            episodes = list(chain(*self._streak))
            scores = [episode.grade.score for episode in episodes if not episode.grade.error]
            raise UserError(
                f"algorithm.filter_groups dropped {len(self._streak):,} groups in a row, whose scores were from "
                f"{min(scores):g} to {max(scores):g}{beside_reward(failure_share(episodes))}. The prompts are "
                "all too hard or too easy, or the reward does not find the answers. Check the rollouts, or set "
                "algorithm.filter_groups.max_num_gen_batches to continue."
            )

    def end_step(self, kept: Sequence[Group]) -> Metrics:
        """Describes all groups that the step sampled. Raises `NoGrades` if the reward failed on every one of them."""
        sampled_groups = len(kept) + self._rejected_groups
        episodes = [*chain(*kept), *self._rejected]
        self._rejected = []
        self._rejected_groups = 0
        self._streak = []
        if not (self._is_on and sampled_groups):
            return {}
        settled = settle_failures(episodes, self._failure_score)
        sampled = [episode for episode in settled if not episode.greedy]
        if len(kept) < self._batch_size and self.most_sampled and self.most_sampled > self.at_once:
            logger.warning(
                CodedWarning(
                    "short_step",
                    f"only {len(kept):,} of {sampled_groups:,} groups did not tie, so this step has fewer than "
                    f"{self._batch_size:,} prompts. algorithm.filter_groups.max_num_gen_batches limits the sampling.",
                )
            )
        return {
            "filter_groups/drawn": sampled_groups,
            "filter_groups/generated_tokens": sum(len(episode.sampled_ids) for episode in episodes),
            "filter_groups/dropped_share": 1 - len(kept) / sampled_groups,
            # Among the kept groups the mean score stays near the middle, however good the model gets.
            "filter_groups/score_mean": fmean(episode.grade.score for episode in sampled),
            FAILURE_SHARE: failure_share(sampled),
        }
