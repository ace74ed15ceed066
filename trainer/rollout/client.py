"""How a rollout function reaches the engines. Everything here runs on the collector's event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import count

from rlcore.turns import Turn, training_rows
from rlcore.types import Completion, Episode, Request, SamplingParams, Task
from trainer.rollout.engines import Engines


class RequestBatcher:
    """Sends the requests that are made in one turn of the event loop to the engines together.

    So a step's first turns reach the engines as one batch, and the requests of a group share their prefill.
    """

    def __init__(self, engines: Engines, max_model_len: int | None) -> None:
        self._engines = engines
        self._max_model_len = max_model_len
        self._request_ids = count()
        self._unsent: dict[int, list[Request]] = {}  # by group
        self._results: dict[int, asyncio.Future[Completion]] = {}  # by request, until its completion arrives
        self._streams: set[asyncio.Task[None]] = set()

    def submit(
        self, group: int, prompt_ids: list[int], sampling: SamplingParams, seed: int
    ) -> asyncio.Future[Completion]:
        if self._max_model_len:  # as in verl, it shortens the response of a long prompt
            sampling = replace(sampling, max_tokens=min(sampling.max_tokens, self._max_model_len - len(prompt_ids)))
        request = Request(next(self._request_ids), prompt_ids, sampling, seed)
        if not self._unsent:
            stream = asyncio.create_task(self._send())
            self._streams.add(stream)
            stream.add_done_callback(self._streams.discard)
        self._unsent.setdefault(group, []).append(request)
        self._results[request.id] = asyncio.get_running_loop().create_future()
        return self._results[request.id]

    async def abort_all(self) -> None:
        """Aborts what is still being generated, and waits until the engines are idle."""
        while self._streams:
            if self._results:  # again and again, since an abort may overtake its request
                self._engines.abort(list(self._results))
            await asyncio.wait(self._streams, timeout=1)

    async def _send(self) -> None:
        groups = list(self._unsent.values())
        self._unsent = {}
        try:
            async for completions in self._engines.generate(groups):
                for completion in completions:
                    result = self._results.pop(completion.request_id)
                    if not result.cancelled():
                        result.set_result(completion)
        except Exception as error:
            for request in (request for group in groups for request in group if request.id in self._results):
                result = self._results.pop(request.id)
                if not result.cancelled():
                    result.set_exception(error)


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
