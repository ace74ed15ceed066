"""How a rollout function reaches the engines. Everything here runs on the collector's event loop."""

from collections.abc import Awaitable, Callable
from itertools import count

from rlcore.turns import Turn, training_rows
from rlcore.types import Completion, Episode, SamplingParams, Task
from trainer.rollout.batcher import RequestBatcher


class EpisodeClient:
    """The policy, as one episode's rollout function sees it. It records each turn's exact tokens."""

    def __init__(
        self,
        batcher: RequestBatcher,
        task: Task,
        group: int,
        sampling: SamplingParams,
        seed_of_turn: Callable[[int], int],
    ) -> None:
        self._batcher = batcher
        self._task = task
        self._group = group
        self._sampling = sampling
        self._seed_of_turn = seed_of_turn
        self._turn_numbers = count()
        self._turns: list[Turn] = []

    async def generate(self, prompt_ids: list[int]) -> Completion:
        """Samples one turn after `prompt_ids`, which are all the tokens that the policy is to see."""
        seed = self._seed_of_turn(next(self._turn_numbers))
        completion = await self._batcher.submit(self._group, prompt_ids, self._sampling, seed)
        self._turns.append(Turn(prompt_ids, completion))
        return completion

    def episode(self) -> Episode:
        """The turns so far, of which there must be one, as an episode that has yet to be graded."""
        return Episode(
            group=self._group,
            task=self._task,
            rows=training_rows(self._turns),
            finish_reason=self._turns[-1].completion.finish_reason,
            num_turns=len(self._turns),
        )


RolloutFunction = Callable[[Task, EpisodeClient], Awaitable[Episode]]


async def single_turn(task: Task, client: EpisodeClient) -> Episode:
    """The simplest rollout function: the policy answers the task's prompt once."""
    await client.generate(task.prompt_ids)
    return client.episode()
