"""From tasks to graded episodes. Each episode is graded as it ends, while the others still generate."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, islice
from typing import Any, TypeVar

from rlcore.coded_warning import CodedWarning
from rlcore.data.responses import ResponseReader
from rlcore.rewards.failures import final_grade, settle_failures
from rlcore.seeds import derive_seed
from rlcore.types import UNGRADED, Completion, Episode, Group, Response, SamplingParams, Task
from trainer.rollout.client import EpisodeClient, RequestBatcher
from trainer.rollout.engines import Engines
from trainer.rollout.reward_model import RewardModel
from trainer.rollout.spec import RolloutSpec
from workers.reward.pool import RewardPool

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Grading:
    """All that it takes to give an episode its reward."""

    pool: RewardPool
    reward_model: RewardModel | None
    failure_score: float | None
    total_steps: int = 0  # of the run, which a reward may ask for


class Collector:
    """Runs rollout functions and rewards on the event loop `events`, which has a thread of its own.

    Call `start` and the coroutines on that loop, and the other methods on the main thread. Tasks are given by their
    positions in the run, which seed their episodes.
    """

    def __init__(
        self,
        engines: Engines,
        events: asyncio.AbstractEventLoop,
        reader: ResponseReader,
        grading: Grading | None,
        seed: int,
        max_model_len: int | None,
    ) -> None:
        """Without `grading`, episodes get their text and no grade."""
        self._engines = engines
        self._events = events
        self._reader = reader
        self._grading = grading
        self._seed = seed
        self._episode_numbers = count()
        self._batcher = RequestBatcher(engines, max_model_len)

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Waits for `work`, with the engines awake."""
        try:
            self._engines.wake()
        except BaseException:
            work.close()
            raise
        result = asyncio.run_coroutine_threadsafe(work, self._events)
        while not wait([result], _POLL_SECONDS).done:
            self._engines.wake()
        return result.result()

    def run_without_engines(self, work: Coroutine[Any, Any, None]) -> None:
        """Waits for `work`, which must wait for no engine."""
        asyncio.run_coroutine_threadsafe(work, self._events).result()

    def collect(self, tasks: Mapping[int, Task], spec: RolloutSpec) -> list[Episode]:
        """Returns the tasks' episodes with their final rewards, in the order of the tasks."""

        async def all_groups() -> list[Group]:
            return await asyncio.gather(*self.start(tasks, spec).values())

        return self.finish([episode for group in self.run(all_groups()) for episode in group])

    def stream(self, tasks: Iterator[tuple[int, Task]], spec: RolloutSpec, window: int) -> Iterator[Group]:
        """Yields the groups of `tasks` in order, as they end, and holds at most `window` of them at a time.

        A failed grade has no score yet, since that depends on all the others.
        """
        grading = self._grading
        # A reward model needs the engines asleep, and the `batch` manager expects many groups in a call.
        takes_whole_window = bool(grading and (grading.reward_model or grading.pool.all_at_once))
        running: deque[asyncio.Future[Group]] = deque()

        async def next_groups(new_tasks: Mapping[int, Task]) -> list[Group]:
            running.extend(self.start(new_tasks, spec).values())
            groups: list[Group] = []
            while running and (not groups or takes_whole_window or running[0].done()):
                groups.append(await running.popleft())
            return groups

        while True:
            room = window - len(running)
            # Tasks start many at a time, so that the engines prefill them together.
            new_tasks = dict(islice(tasks, room)) if 4 * room >= window else {}
            groups = self.run(next_groups(new_tasks))
            if not groups:
                return
            if grading and grading.reward_model:
                scored = iter(grading.reward_model.add_scores(list(chain(*groups))))
                groups = [list(islice(scored, len(group))) for group in groups]
            yield from groups

    def start(self, tasks: Mapping[int, Task], spec: RolloutSpec) -> dict[int, asyncio.Future[Group]]:
        """Starts the tasks' episodes. Each group is done once the reward functions have graded it."""
        running = {
            position: [
                asyncio.create_task(self._roll_out(task, position, number, sampling, spec))
                for number, sampling in enumerate(spec.sampling_of_episodes(task))
            ]
            for position, task in tasks.items()
        }

        async def group_of(graded: asyncio.Future[list[Episode]], position: int) -> Group:
            return [episode for episode in await graded if episode.group == position]

        # The `batch` reward manager gets all the groups in one call.
        all_at_once = self._grading and self._grading.pool.all_at_once
        calls = [list(tasks)] if all_at_once else [[position] for position in tasks]
        groups: dict[int, asyncio.Future[Group]] = {}
        for positions in calls:
            episodes = [episode for position in positions for episode in running[position]]
            graded = asyncio.create_task(self._grade(episodes))
            graded.add_done_callback(partial(_cancel, episodes))
            groups |= {position: asyncio.create_task(group_of(graded, position)) for position in positions}
        return groups

    def finish(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Adds the reward model's scores, and gives each failed grade its score. Both need all of a step's episodes."""
        if self._grading is None:
            return list(episodes)
        if self._grading.reward_model:
            episodes = self._grading.reward_model.add_scores(episodes)
        settled = settle_failures(episodes, self._grading.failure_score)
        # An episode that failed has had a warning of its own.
        failures = [episode.grade for episode in settled if episode.grade.error and not episode.has_failed]
        if failures:
            logger.warning(
                CodedWarning(
                    "reward_failed",
                    f"the reward failed on {len(failures)} of {len(settled)} samples. "
                    f"The first was given the score {failures[0].score:g}, since {failures[0].error}",
                )
            )
        return settled

    async def sample(self, tasks: Mapping[int, Task], sampling: SamplingParams, purpose: str) -> list[Completion]:
        """One completion of each task's prompt, with no rollout function and no grade."""
        results = [
            self._batcher.submit(
                position, task.prompt_ids, sampling, derive_seed(self._seed, purpose, position), images=task.images
            )
            for position, task in tasks.items()
        ]
        return await asyncio.gather(*results)

    async def abort_all(self) -> None:
        """Aborts what is still being generated, and waits until the engines are idle."""
        await self._batcher.abort_all()

    async def _roll_out(
        self, task: Task, position: int, number: int, sampling: SamplingParams, spec: RolloutSpec
    ) -> Episode:
        def seed_of_turn(turn: int) -> int:
            place = (position, number, turn) if turn else (position, number)
            return derive_seed(self._seed, spec.purpose, *place)

        number_in_run = next(self._episode_numbers)
        client = EpisodeClient(self._batcher, task, position, number_in_run, sampling, seed_of_turn)
        try:
            episode = await spec.rollout(task, client)
        finally:
            self._batcher.end_episode(number_in_run)
        return replace(episode, greedy=number == spec.samples)

    async def _grade(self, running: Sequence[asyncio.Task[Episode]]) -> list[Episode]:
        """Hands each episode to the reward as it ends. Returns them all, in their order."""
        numbers = {episode: number for number, episode in enumerate(running)}
        ended: asyncio.Queue[asyncio.Task[Episode]] = asyncio.Queue()
        for episode in running:
            episode.add_done_callback(ended.put_nowait)
        texts: dict[int, str] = {}

        async def responses() -> AsyncIterator[tuple[int, Response]]:
            for _ in running:
                episode = await ended.get()
                response = self._reader.read(episode.result())
                texts[numbers[episode]] = response.text
                if episode.result().grade is UNGRADED:
                    yield numbers[episode], self._with_progress(response)

        if self._grading:
            grades = await self._grading.pool.grade(responses())
        else:
            grades = {number: UNGRADED async for number, _ in responses()}
        graded = []
        for number, done in enumerate(task.result() for task in running):
            graded.append(replace(done, text=texts[number], grade=final_grade(done, grades.get(number))))
        return graded

    def _with_progress(self, response: Response) -> Response:
        if not (self._grading and response.details):
            return response
        details = replace(response.details, steps_done=self._engines.version, total_steps=self._grading.total_steps)
        return replace(response, details=details)


def _cancel(episodes: Sequence[asyncio.Task[Episode]], _: object) -> None:
    """Ends the episodes of a group that has failed or was cancelled, so that they start no further turn."""
    for episode in episodes:
        episode.cancel()
