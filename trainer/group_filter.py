"""DAPO's dynamic sampling: a group that ties is dropped, and the next prompt takes its place at once."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from rlcore.algorithms.selection import ties
from rlcore.errors import UserError
from rlcore.rewards.grades import settle_failures
from rlcore.settings.schema import Settings
from rlcore.types import Prompt, Trajectory
from trainer.collector import Collector, Draw, Group

_BARREN_ROUNDS = 20  # of nothing but ties, after which a step with no limit gives up
_BARREN_PROMPTS = 256  # but not before this many


@dataclass
class Filtered:
    kept: list[Trajectory]
    dropped: list[Trajectory]
    drawn: int = 0  # prompts, up to the last that was kept


class GroupFilter:
    """Groups are accepted in the order of their prompts, so the result does not depend on which finishes first."""

    def __init__(self, collector: Collector, prompt_at: Callable[[int], Prompt], settings: Settings) -> None:
        self._collector, self._prompt_at, self._settings = collector, prompt_at, settings
        self._wanted = settings.data.train_batch_size
        self._at_once = settings.data.gen_batch_size or self._wanted
        self._most = max(settings.algorithm.filter_groups.max_num_gen_batches, 0) * self._at_once

    def draw(self, first: int, draw: Draw) -> Filtered:
        """From the prompt at the position `first`. Those answered beyond the last that is needed are not counted."""
        return asyncio.run(self._draw(first, draw))

    async def _draw(self, first: int, draw: Draw) -> Filtered:
        result, accepted = Filtered([], []), 0
        waiting: dict[asyncio.Future[Group], int] = {}
        graded: dict[int, tuple[Group, bool]] = {}  # by position, with whether it is informative
        informative, started = 0, 0
        while accepted < self._wanted:
            room = self._at_once - informative - len(waiting) if informative < self._wanted else 0
            if (room := min(room, self._most - started) if self._most else room) > 0:
                prompts = {at: self._prompt_at(at) for at in range(first + started, first + started + room)}
                waiting |= {future: at for at, future in self._collector.start(prompts, draw).items()}
                started += room
            if not waiting:
                break
            done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for future in done:
                teaches = not ties(future.result(), self._settings)
                graded[waiting.pop(future)] = future.result(), teaches
                informative += teaches
            while accepted < self._wanted and first + result.drawn in graded:
                group, teaches = graded.pop(first + result.drawn)
                (result.kept if teaches else result.dropped).extend(group)
                accepted, result.drawn = accepted + teaches, result.drawn + 1
                if not accepted:
                    self._require_hope(result)
        for future in waiting:
            future.cancel()
        await self._collector.stop()
        return result

    def _require_hope(self, so_far: Filtered) -> None:
        if so_far.drawn == self._wanted:
            settle_failures(so_far.dropped)  # raises if the reward has failed on all of them
        if not self._most and so_far.drawn >= max(_BARREN_ROUNDS * self._at_once, _BARREN_PROMPTS):
            scores = [t.grade.score for t in so_far.dropped if not t.grade.error]
            raise UserError(
                f"algorithm.filter_groups dropped {so_far.drawn:,} groups in a row, whose scores were from "
                f"{min(scores):g} to {max(scores):g}. The prompts are all too hard or too easy, or the reward does not "
                "find the answers. Check the rollouts, or set algorithm.filter_groups.max_num_gen_batches to go on."
            )
