"""DAPO's dynamic sampling: a group whose rewards tie is rejected, and the next task takes its place at once."""

from collections.abc import Callable, Sequence
from itertools import chain
from statistics import fmean

from rlcore.algorithms.selection import ties
from rlcore.errors import UserError
from rlcore.rewards.failures import failure_share, require_a_grade, settle_failures
from rlcore.settings.schema import Settings
from rlcore.types import Episode, Group, Metrics
from trainer.health.curves import FAILURE_SHARE
from trainer.health.failed_grades import beside_reward

# A step with no limit on its draws gives up after this many rounds of nothing but ties, and at least so many groups.
_MOST_TIED_ROUNDS = 20
_MOST_TIED_GROUPS = 256


class GroupFilter:
    """Says which groups to reject, and keeps count for the coming step. Switched off, it rejects none."""

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        options = settings.algorithm.filter_groups
        self._settings = settings
        self._warn = warn
        self._is_on = options.enable
        self._batch_size = settings.data.train_batch_size
        self.at_once = self._batch_size  # groups that are drawn in one round
        self.most_drawn: int | None = None  # for one step
        if options.enable:
            self.at_once = settings.data.gen_batch_size or self._batch_size
        if options.enable and options.max_num_gen_batches > 0:
            self.most_drawn = options.max_num_gen_batches * self.at_once
        self._rejected: list[Episode] = []
        self._rejected_groups = 0

    def rejects(self, group: Group) -> bool:
        return self._is_on and ties(group, self._settings)

    def count_rejected(self, group: Group, has_useful_group: bool) -> None:
        """Raises if the step has no useful group so far, and little hope of one."""
        self._rejected += group
        self._rejected_groups += 1
        if has_useful_group or self._rejected_groups < self._batch_size:
            return
        require_a_grade(self._rejected)
        if not self.most_drawn and self._rejected_groups >= max(_MOST_TIED_ROUNDS * self.at_once, _MOST_TIED_GROUPS):
            scores = [episode.grade.score for episode in self._rejected if not episode.grade.error]
            raise UserError(
                f"algorithm.filter_groups dropped {self._rejected_groups:,} groups in a row, whose scores were from "
                f"{min(scores):g} to {max(scores):g}{beside_reward(failure_share(self._rejected))}. The prompts are "
                "all too hard or too easy, or the reward does not find the answers. Check the rollouts, or set "
                "algorithm.filter_groups.max_num_gen_batches to go on."
            )

    def end_step(self, kept: Sequence[Group]) -> Metrics:
        """Describes all groups that the step drew. Raises `NoGrades` if the reward failed on every one of them."""
        drawn_groups = len(kept) + self._rejected_groups
        episodes = [*chain(*kept), *self._rejected]
        self._rejected = []
        self._rejected_groups = 0
        if not (self._is_on and drawn_groups):
            return {}
        settled = settle_failures(episodes, self._settings.reward.failure_score)
        drawn = [episode for episode in settled if not episode.greedy]
        if len(kept) < self._batch_size and self.most_drawn and self.most_drawn > self.at_once:
            self._warn(
                f"only {len(kept):,} of {drawn_groups:,} groups did not tie, so this step has fewer than "
                f"{self._batch_size:,} prompts. algorithm.filter_groups.max_num_gen_batches limits the draws."
            )
        return {
            "filter_groups/drawn": drawn_groups,
            "filter_groups/dropped_share": 1 - len(kept) / drawn_groups,
            # Among the kept groups the mean score stays near the middle, however good the model gets.
            "filter_groups/score_mean": fmean(episode.grade.score for episode in drawn),
            FAILURE_SHARE: failure_share(drawn),
        }
