"""From prompts to graded trajectories. Grading starts as each response finishes, while the rest generate."""

import asyncio
from collections.abc import Callable, Mapping

from rlcore.data.tokenize import Codec
from rlcore.rewards.grades import settle_failures
from rlcore.seeds import derive_seed
from rlcore.types import Completion, Prompt, Request, Sampling, Trajectory
from workers.cluster.group import WorkerGroup
from workers.hybrid import HybridWorker
from workers.reward_pool import RewardPool


class Collector:
    def __init__(
        self, workers: WorkerGroup, rewards: RewardPool, codec: Codec, seed: int, warn: Callable[[str], None]
    ) -> None:
        self._workers, self._rewards, self._codec, self._seed, self.warn = (
            workers,
            rewards,
            codec,
            seed,
            warn,
        )

    def collect(self, prompts: Mapping[int, Prompt], samples: int, sampling: Sampling) -> list[Trajectory]:
        """`prompts` is keyed by position in the run. The result is in that order, then by sample number."""
        trajectories = settle_failures(asyncio.run(self._collect(prompts, samples, sampling)))
        if errors := [t.grade.error for t in trajectories if t.grade.error]:
            self.warn(
                f"the reward function failed on {len(errors)} of {len(trajectories)} samples, which get their "
                f"group's lowest score. On the first, {errors[0]}"
            )
        return trajectories

    async def _collect(self, prompts: Mapping[int, Prompt], samples: int, sampling: Sampling) -> list[Trajectory]:
        draws = [(group, sample) for group in prompts for sample in range(samples)]
        requests = [
            Request(number, prompts[group].token_ids, sampling, derive_seed(self._seed, "sample", group, sample))
            for number, (group, sample) in enumerate(draws)
        ]

        async def grade(completion: Completion) -> Trajectory:
            group, _ = draws[completion.request_id]
            stopped = completion.finish_reason == "stop"
            text = self._codec.decode(completion.token_ids[:-1] if stopped else completion.token_ids)
            verdict = await self._rewards.grade(prompts[group], text)
            return Trajectory(group, prompts[group], completion, text, verdict)

        grading: dict[int, asyncio.Future[Trajectory]] = {}
        async for completions in self._workers.stream(HybridWorker.generate, requests):
            grading |= {c.request_id: asyncio.ensure_future(grade(c)) for c in completions}
        return list(await asyncio.gather(*(grading[request.id] for request in requests)))
