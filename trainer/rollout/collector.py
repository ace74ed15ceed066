"""From prompts to graded trajectories. Grading starts as each response finishes, while the rest generate."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, TypeVar

from rlcore.data.responses import ResponseReader
from rlcore.data.tokenize import ChatTokenizer
from rlcore.rewards.failures import settle_failures
from rlcore.secrets.redaction import redact
from rlcore.seeds import derive_seed
from rlcore.settings.schema import Settings
from rlcore.types import Completion, Grade, Prompt, Request, Response, SamplingParams, Trajectory
from trainer.rollout.engines import Engines
from trainer.rollout.reward_model import RewardModel
from workers.reward.pool import RewardPool

Group = list[Trajectory]
Result = TypeVar("Result")
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class RolloutSpec:
    """How each prompt is answered."""

    sampling: SamplingParams
    samples: int
    purpose: str = "sample"  # each has seeds of its own
    greedy: bool = False  # one more response, in the same pass and on the same prefill


def _without_secrets(grade: Grade) -> Grade:
    """A reward's error or strings may quote its key, and they are saved with the sample."""
    return replace(
        grade,
        error=grade.error and redact(grade.error),
        texts={name: redact(text) for name, text in grade.texts.items()},
    )


class Collector:
    """Generation and grading go on in `events`, on a thread of their own. `start` and the coroutines are for there."""

    def __init__(
        self,
        engines: Engines,
        events: asyncio.AbstractEventLoop,
        rewards: RewardPool,
        chat_tokenizer: ChatTokenizer,
        settings: Settings,
        warn: Callable[[str], None],
        reward_model: RewardModel | None = None,
    ) -> None:
        self._engines, self._rewards, self._reward_model = engines, rewards, reward_model
        self._reader = ResponseReader(chat_tokenizer)
        self._events, self._seed, self._warn = events, settings.sampling_seed, warn
        self._failure_score = settings.reward.failure_score
        self._max_model_len = settings.actor_rollout_ref.rollout.max_model_len
        self._request_ids, self._in_flight = count(), set[int]()
        self._streams: set[asyncio.Future[None]] = set()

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

    def tell(self, work: Coroutine[Any, Any, None]) -> None:
        """For `work` that waits for no engine."""
        asyncio.run_coroutine_threadsafe(work, self._events).result()

    def collect(self, prompts: Mapping[int, Prompt], draw: RolloutSpec) -> list[Trajectory]:
        """`prompts` is keyed by position in the run. The result is in that order, then by sample number."""

        async def groups() -> list[Group]:
            return await asyncio.gather(*self.start(prompts, draw).values())

        return self.finish([trajectory for group in self.run(groups()) for trajectory in group])

    async def sample(self, prompts: Mapping[int, Prompt], sampling: SamplingParams, purpose: str) -> list[Completion]:
        """One response to each prompt, with no grade."""
        groups = [
            [self._request(prompt, sampling, derive_seed(self._seed, purpose, group))]
            for group, prompt in prompts.items()
        ]
        return await asyncio.gather(*self._generate(groups).values())

    def start(self, prompts: Mapping[int, Prompt], draw: RolloutSpec) -> dict[int, asyncio.Future[Group]]:
        """Adds the prompts to what the engines are doing. Each group comes as it is graded, and is yet to `finish`."""
        greedy = replace(draw.sampling, temperature=0, top_p=1.0, top_k=-1)
        requests = {
            group: [
                self._request(prompt, how, derive_seed(self._seed, draw.purpose, group, i))
                for i, how in enumerate([draw.sampling] * draw.samples + [greedy] * draw.greedy)
            ]
            for group, prompt in prompts.items()
        }
        arrivals = self._generate(list(requests.values()))

        async def graded(groups: Sequence[int]) -> dict[int, Group]:
            owners = {request.id: group for group in groups for request in requests[group]}
            responses: dict[int, Response] = {}

            async def as_they_finish() -> AsyncIterator[tuple[int, Response]]:
                for arrival in asyncio.as_completed([arrivals[number] for number in owners]):
                    number = (completion := await arrival).request_id
                    responses[number] = self._reader.read(prompts[owners[number]], completion)
                    yield number, responses[number]

            grades = await self._rewards.grade(as_they_finish())
            return {
                group: [
                    Trajectory(
                        group,
                        prompts[group],
                        arrivals[r.id].result(),
                        responses[r.id].text,
                        _without_secrets(grades[r.id]),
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
                self._engines.abort(list(self._in_flight))
            await asyncio.wait(self._streams, timeout=1)

    def finish(self, trajectories: Sequence[Trajectory]) -> list[Trajectory]:
        """Adds the reward model's scores, and gives each failed grade one."""
        if self._reward_model:
            trajectories = self._reward_model.add_scores(trajectories)
        settled = settle_failures(trajectories, self._failure_score)
        if failures := [t.grade for t in settled if t.grade.error]:
            self._warn(
                f"the reward failed on {len(failures)} of {len(settled)} samples. "
                f"The first was given the score {failures[0].score:g}, since {failures[0].error}"
            )
        return settled

    def _request(self, prompt: Prompt, sampling: SamplingParams, seed: int) -> Request:
        """As in verl, `max_model_len` shortens the response of a long prompt."""
        if self._max_model_len:
            room = self._max_model_len - len(prompt.token_ids)
            sampling = replace(sampling, max_tokens=min(sampling.max_tokens, room))
        return Request(next(self._request_ids), prompt.token_ids, sampling, seed)

    def _generate(self, groups: list[list[Request]]) -> dict[int, asyncio.Future[Completion]]:
        arrivals = {request.id: self._events.create_future() for group in groups for request in group}
        self._in_flight.update(arrivals)

        async def deliver() -> None:
            try:
                async for completions in self._engines.generate(groups):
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
