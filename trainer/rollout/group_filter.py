"""DAPO's dynamic sampling: a group that ties is dropped, and the next prompt takes its place at once."""

import asyncio
from collections.abc import Callable
from statistics import fmean

from rlcore.algorithms.selection import ties
from rlcore.errors import UserError
from rlcore.rewards.failures import failure_share, require_a_grade, settle_failures
from rlcore.settings.schema import Settings
from rlcore.types import Metrics, Trajectory
from trainer.health.curves import FAILURE_SHARE
from trainer.health.failed_grades import beside_reward
from trainer.rollout.collector import Collector, Group, RolloutSpec
from trainer.rollout.prompt_source import PromptSource

_BARREN_ROUNDS = 20  # of nothing but ties, after which a step with no limit gives up
_BARREN_PROMPTS = 256  # but not before this many


class Tally:
    """The groups that the filter has seen for one step."""

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self.wanted, self._warn = settings.data.train_batch_size, warn
        self.at_once = settings.data.gen_batch_size or self.wanted
        self.most = max(settings.algorithm.filter_groups.max_num_gen_batches, 0) * self.at_once  # 0: no limit
        self._failure_score = settings.reward.failure_score
        self.kept: list[Trajectory] = []
        self._dropped: list[Trajectory] = []
        self.drawn = self.accepted = 0

    def add(self, group: Group, teaches: bool) -> None:
        (self.kept if teaches else self._dropped).extend(group)
        self.accepted, self.drawn = self.accepted + teaches, self.drawn + 1

    def require_hope(self) -> None:
        if self.accepted:
            return
        if self.drawn >= self.wanted:
            require_a_grade(self._dropped)
        if not self.most and self.drawn >= max(_BARREN_ROUNDS * self.at_once, _BARREN_PROMPTS):
            scores = [t.grade.score for t in self._dropped if not t.grade.error]
            raise UserError(
                f"algorithm.filter_groups dropped {self.drawn:,} groups in a row, whose scores were from "
                f"{min(scores):g} to {max(scores):g}{beside_reward(failure_share(self._dropped))}. The prompts are all "
                "too hard or too easy, or the reward does not find the answers. Check the rollouts, or set "
                "algorithm.filter_groups.max_num_gen_batches to go on."
            )

    def report(self) -> Metrics:
        """Raises `NoGrades` if the reward failed on every sample that was drawn."""
        drawn = [t for t in settle_failures([*self.kept, *self._dropped], self._failure_score) if not t.greedy]
        if self.accepted < self.wanted and self.most > self.at_once:
            self._warn(
                f"only {self.accepted:,} of {self.drawn:,} groups did not tie, so this step has fewer than "
                f"{self.wanted:,} prompts. algorithm.filter_groups.max_num_gen_batches limits the draws."
            )
        return {
            "filter_groups/drawn": self.drawn,
            "filter_groups/dropped_share": 1 - self.accepted / self.drawn,
            # Among the kept groups the mean score stays near the middle, however good the model gets.
            "filter_groups/score_mean": fmean(t.grade.score for t in drawn),
            FAILURE_SHARE: failure_share(drawn),
        }


class GroupFilter:
    """Groups are accepted in the order of their prompts, so the result does not depend on which finishes first."""

    def __init__(
        self, collector: Collector, prompts: PromptSource, settings: Settings, warn: Callable[[str], None]
    ) -> None:
        self._collector, self._prompts, self._settings, self._warn = collector, prompts, settings, warn

    def draw(self, draw: RolloutSpec) -> Tally:
        """From the coming prompts. Those answered beyond the last that is needed are not counted."""
        return self._collector.run(self._draw(draw))

    async def _draw(self, draw: RolloutSpec) -> Tally:
        tally = Tally(self._settings, self._warn)
        waiting: dict[asyncio.Future[Group], int] = {}
        graded: dict[int, tuple[Group, bool]] = {}  # by the order of starting, with whether it is informative
        informative, started = 0, 0
        while tally.accepted < tally.wanted:
            room = tally.at_once - informative - len(waiting) if informative < tally.wanted else 0
            if (room := min(room, tally.most - started) if tally.most else room) > 0:
                futures = self._collector.start(self._prompts.peek(room, skip=started), draw).values()
                waiting |= {future: number for number, future in enumerate(futures, started)}
                started += room
            if not waiting:
                break
            done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for future in done:
                teaches = not ties(future.result(), self._settings)
                graded[waiting.pop(future)] = future.result(), teaches
                informative += teaches
            while tally.accepted < tally.wanted and tally.drawn in graded:
                tally.add(*graded.pop(tally.drawn))
                tally.require_hope()
        for future in waiting:
            future.cancel()
        await self._collector.stop()
        return tally
