"""How a rollout function reaches the engines. Everything here runs on the collector's event loop."""

from collections.abc import Awaitable, Callable
from itertools import count

from rlcore.turns import Turn, training_rows
from rlcore.types import Completion, Episode, Images, SamplingParams, Task, TrainingRow
from trainer.rollout.batcher import RequestBatcher


class EpisodeClient:
    """The policy, as one episode's rollout function sees it. It records each turn's exact tokens."""

    def __init__(
        self,
        batcher: RequestBatcher,
        task: Task,
        group: int,
        number: int,
        sampling: SamplingParams,
        seed_of_turn: Callable[[int], int],
    ) -> None:
        """`number` is unique in the run, and keeps the episode's turns on one engine."""
        self.sampling = sampling
        self._batcher = batcher
        self.task = task
        self._group = group
        self._number = number
        self._seed_of_turn = seed_of_turn
        self.restart()

    @property
    def has_turns(self) -> bool:
        return bool(self._turns)

    def restart(self) -> None:
        """Forgets the turns so far. The next attempt has the same seeds, so a passing failure changes no sample."""
        self._turn_numbers = count()
        self._turns: dict[int, Turn] = {}  # by the order in which they were asked for, which no timing changes

    async def generate(
        self, prompt_ids: list[int], sampling: SamplingParams | None = None, images: Images = ()
    ) -> Completion:
        """Samples one turn after `prompt_ids`, which with their `images` are all that the policy is to see.

        `sampling` may differ from the episode's own only in where the turn ends.
        """
        turns = self._turns  # of this attempt
        turn_number = next(self._turn_numbers)
        seed = self._seed_of_turn(turn_number)
        completion = await self._batcher.submit(
            self._group, prompt_ids, sampling or self.sampling, seed, self._number, images
        )
        turns[turn_number] = Turn(prompt_ids, completion, images)
        return completion

    def episode(self) -> Episode:
        """The turns so far, as an episode that has yet to be graded. With no turn, it has one token that is masked."""
        if not self._turns:
            prompt_ids = self.task.prompt_ids
            row = TrainingRow(
                prompt_ids,
                prompt_ids[-1:],
                loss_mask=[False],
                logprobs=[0.0],
                weight_versions=[0],
                images=self.task.images,
            )
            return Episode(group=self._group, task=self.task, rows=[row], finish_reason="abort", num_turns=1)
        turns = [self._turns[number] for number in sorted(self._turns)]
        return Episode(
            group=self._group,
            task=self.task,
            rows=training_rows(turns),
            finish_reason=turns[-1].completion.finish_reason,
            num_turns=2 * len(turns),
        )


RolloutFunction = Callable[[Task, EpisodeClient], Awaitable[Episode]]


async def single_turn(task: Task, client: EpisodeClient) -> Episode:
    """The simplest rollout function: the policy answers the task's prompt once."""
    await client.generate(task.prompt_ids, images=task.images)
    return client.episode()
