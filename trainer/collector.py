"""From prompts to graded trajectories. Grading starts as each response finishes, while the rest generate."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping

from rlcore.data.tokenize import Codec
from rlcore.rewards.grades import settle_failures
from rlcore.seeds import derive_seed
from rlcore.types import Completion, Prompt, Request, Response, Sampling, Trajectory
from workers.cluster.group import WorkerGroup
from workers.reward_pool import RewardPool
from workers.rollout.worker import RolloutWorker


class Collector:
    def __init__(
        self, workers: WorkerGroup, rewards: RewardPool, codec: Codec, seed: int, warn: Callable[[str], None]
    ) -> None:
        self._workers, self._rewards, self._codec = workers, rewards, codec
        self._seed, self._warn = seed, warn

    def collect(
        self, prompts: Mapping[int, Prompt], samples: int, sampling: Sampling, purpose: str = "sample"
    ) -> list[Trajectory]:
        """`prompts` is keyed by position in the run. The result is in that order, then by sample number.

        Each `purpose` has seeds of its own.
        """
        trajectories = settle_failures(asyncio.run(self._collect(prompts, samples, sampling, purpose)))
        if failures := [t.grade for t in trajectories if t.grade.error]:
            self._warn(
                f"the reward failed on {len(failures)} of {len(trajectories)} samples. "
                f"The first was given the score {failures[0].score:g}, since {failures[0].error}"
            )
        return trajectories

    async def _collect(
        self, prompts: Mapping[int, Prompt], samples: int, sampling: Sampling, purpose: str
    ) -> list[Trajectory]:
        draws = [(group, sample) for group in prompts for sample in range(samples)]
        requests = [
            Request(number, prompts[group].token_ids, sampling, derive_seed(self._seed, purpose, group, sample))
            for number, (group, sample) in enumerate(draws)
        ]
        answers: dict[int, tuple[Completion, str]] = {}

        async def responses() -> AsyncIterator[tuple[int, Response]]:
            async for completions in self._workers.stream(RolloutWorker.generate, requests):
                for completion in completions:
                    number, stopped = completion.request_id, completion.finish_reason == "stop"
                    prompt = prompts[draws[number][0]]
                    text = self._codec.decode(completion.token_ids[:-1] if stopped else completion.token_ids)
                    answers[number] = completion, text
                    yield (
                        number,
                        Response(text, prompt.data_source, prompt.ground_truth, prompt.extra_info, not stopped),
                    )

        grades = await self._rewards.grade(responses())
        return [Trajectory(group, prompts[group], *answers[n], grades[n]) for n, (group, _) in enumerate(draws)]
