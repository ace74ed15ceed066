"""From prompts to graded trajectories. Grading starts as each response finishes, while the rest generate."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from rlcore.data.tokenize import Codec
from rlcore.rewards.grades import settle_failures
from rlcore.seeds import derive_seed
from rlcore.types import Completion, Prompt, Request, Response, Sampling, Trajectory
from trainer.engines import Engines
from trainer.reward_model import RewardModel
from workers.reward_pool import RewardPool
from workers.rollout.worker import RolloutWorker

Group = list[Trajectory]
_SLOWEST_TOKEN_SECONDS = 0.25  # vLLM and SGLang show no progress until a response is whole


@dataclass(frozen=True)
class Draw:
    """How each prompt is answered."""

    sampling: Sampling
    samples: int
    purpose: str = "sample"  # each has seeds of its own
    greedy: bool = False  # one more response, in the same pass and on the same prefill


class Collector:
    def __init__(
        self,
        engines: Engines,
        rewards: RewardPool,
        codec: Codec,
        seed: int,
        warn: Callable[[str], None],
        reward_model: RewardModel | None = None,
    ) -> None:
        self._engines, self._rewards, self._codec, self._reward_model = engines, rewards, codec, reward_model
        self._seed, self._warn = seed, warn
        self._request_ids, self._in_flight = count(), set[int]()
        self._streams: set[asyncio.Future[None]] = set()

    def collect(self, prompts: Mapping[int, Prompt], draw: Draw) -> list[Trajectory]:
        """`prompts` is keyed by position in the run. The result is in that order, then by sample number."""

        async def groups() -> list[Group]:
            groups = await asyncio.gather(*self.start(prompts, draw).values())
            await self.stop()
            return groups

        return self.finish([trajectory for group in asyncio.run(groups()) for trajectory in group])

    def sample(self, prompts: Mapping[int, Prompt], sampling: Sampling, purpose: str) -> list[Completion]:
        """One response to each prompt, with no grade."""
        requests = [
            Request(next(self._request_ids), prompt.token_ids, sampling, derive_seed(self._seed, purpose, group))
            for group, prompt in prompts.items()
        ]

        async def completions() -> list[Completion]:
            completions = await asyncio.gather(*self._generate(requests).values())
            await self.stop()
            return completions

        return asyncio.run(completions())

    def start(self, prompts: Mapping[int, Prompt], draw: Draw) -> dict[int, asyncio.Future[Group]]:
        """Adds the prompts to what the engines are doing. Each group comes as it is graded, and is yet to `finish`."""
        greedy = replace(draw.sampling, temperature=0, top_p=1.0, top_k=-1)
        requests = {
            group: [
                Request(next(self._request_ids), prompt.token_ids, how, derive_seed(self._seed, draw.purpose, group, i))
                for i, how in enumerate([draw.sampling] * draw.samples + [greedy] * draw.greedy)
            ]
            for group, prompt in prompts.items()
        }
        arrivals = self._generate([request for group in requests.values() for request in group])

        async def graded(groups: Sequence[int]) -> dict[int, Group]:
            owners = {request.id: group for group in groups for request in requests[group]}
            responses: dict[int, Response] = {}

            async def as_they_finish() -> AsyncIterator[tuple[int, Response]]:
                for arrival in asyncio.as_completed([arrivals[number] for number in owners]):
                    number = (completion := await arrival).request_id
                    responses[number] = self._response(prompts[owners[number]], completion)
                    yield number, responses[number]

            grades = await self._rewards.grade(as_they_finish())
            return {
                group: [
                    Trajectory(
                        group,
                        prompts[group],
                        arrivals[r.id].result(),
                        responses[r.id].text,
                        grades[r.id],
                        i == draw.samples,
                    )
                    for i, r in enumerate(requests[group])
                ]
                for group in groups
            }

        async def member(call: asyncio.Future[dict[int, Group]], group: int) -> Group:
            return (await call)[group]

        together = [list(prompts)] if self._rewards.all_at_once else [[group] for group in prompts]
        calls = [(asyncio.ensure_future(graded(groups)), groups) for groups in together]
        return {group: asyncio.ensure_future(member(call, group)) for call, groups in calls for group in groups}

    async def stop(self) -> None:
        """Aborts what is still being generated, and waits until the engines are idle."""
        while self._streams:
            if self._in_flight:  # again and again, since an abort may overtake its request
                self._engines.workers.call(RolloutWorker.abort, list(self._in_flight))
            await asyncio.wait(self._streams, timeout=1)

    def finish(self, trajectories: Sequence[Trajectory]) -> list[Trajectory]:
        """Adds the reward model's scores, and gives each failed grade one. The engines must be idle."""
        if self._reward_model:
            trajectories = self._reward_model.add_scores(trajectories)
        settled = settle_failures(trajectories)
        if failures := [t.grade for t in settled if t.grade.error]:
            self._warn(
                f"the reward failed on {len(failures)} of {len(settled)} samples. "
                f"The first was given the score {failures[0].score:g}, since {failures[0].error}"
            )
        return settled

    def _generate(self, requests: list[Request]) -> dict[int, asyncio.Future[Completion]]:
        self._engines.wake()
        arrivals = {request.id: asyncio.get_running_loop().create_future() for request in requests}
        self._in_flight.update(arrivals)

        async def deliver() -> None:
            try:
                slowest = _SLOWEST_TOKEN_SECONDS * max(request.sampling.max_tokens for request in requests)
                stream = self._engines.workers.stream(RolloutWorker.generate, requests, least_seconds=slowest)
                async for completions in stream:
                    for completion in completions:
                        self._in_flight.discard(completion.request_id)
                        if not (arrival := arrivals[completion.request_id]).done():
                            arrival.set_result(completion)
            except Exception as error:
                for arrival in arrivals.values():
                    if not arrival.done():
                        arrival.set_exception(error)

        self._streams.add(stream := asyncio.ensure_future(deliver()))
        stream.add_done_callback(self._streams.discard)
        return arrivals

    def _response(self, prompt: Prompt, completion: Completion) -> Response:
        stopped = completion.finish_reason == "stop"
        text = self._codec.decode(completion.token_ids[:-1] if stopped else completion.token_ids)
        return Response(text, prompt.data_source, prompt.ground_truth, prompt.extra_info, not stopped)
