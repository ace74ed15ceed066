"""Gathers the episodes' requests into calls to the engines. Everything here runs on the collector's event loop."""

import asyncio
from collections import Counter
from collections.abc import Coroutine
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

from rlcore.types import Completion, Images, Request, SamplingParams
from trainer.rollout.engines import Engines

_ABORT_AGAIN_SECONDS = 0.2  # an abort may overtake its request on the way to the engine


class RequestBatcher:
    """Sends the requests that are made in one turn of the event loop to the engines together.

    So a step's first turns reach the engines as one batch, and the requests of a group share their prefill. Each
    completion is delivered as it arrives, whatever else was sent with its request.
    """

    def __init__(self, engines: Engines, max_model_len: int | None) -> None:
        self._engines = engines
        self._max_model_len = max_model_len
        self._request_ids = count()
        self._unsent: dict[int, list[Request]] = {}  # by group
        self._results: dict[int, asyncio.Future[Completion]] = {}  # by request, until its completion arrives
        self._cancelled: list[int] = []  # the requests that are about to be aborted
        self._unanswered = Counter[int]()  # how many requests each episode has in `_results`
        self._ended = set[int]()  # the episodes that have ended, and still have such requests
        self._streams: set[asyncio.Task[None]] = set()
        self._aborts: set[asyncio.Task[None]] = set()

    def submit(
        self,
        group: int,
        prompt_ids: list[int],
        sampling: SamplingParams,
        seed: int,
        episode: int | None = None,
        images: Images = (),
    ) -> asyncio.Future[Completion]:
        """Requests one completion. Cancelling the result aborts the request.

        Requests with one `episode`, a number that is unique in the run, go to one engine until `end_episode`.
        """
        if self._max_model_len:  # as in verl, it shortens the response of a long prompt
            sampling = replace(sampling, max_tokens=min(sampling.max_tokens, self._max_model_len - len(prompt_ids)))
        request = Request(next(self._request_ids), prompt_ids, sampling, seed, episode, images)
        if not self._unsent:
            _start(self._send(), self._streams)
        self._unsent.setdefault(group, []).append(request)
        if episode is not None:
            self._unanswered[episode] += 1
        result: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        result.add_done_callback(partial(self._abort_if_cancelled, request.id))
        self._results[request.id] = result
        return result

    def end_episode(self, episode: int) -> None:
        """Forgets which engine serves `episode`, as soon as it has no request left."""
        if self._unanswered[episode]:
            self._ended.add(episode)
        else:
            self._engines.end_episode(episode)

    async def abort_all(self) -> None:
        """Aborts what is still being generated, and waits until the engines are idle."""
        while self._streams:
            await self._engines.abort(list(self._results))
            if self._streams:
                await asyncio.wait(self._streams, timeout=_ABORT_AGAIN_SECONDS)

    async def _send(self) -> None:
        unsent = self._unsent
        self._unsent = {}
        requests = {request.id: request for request in chain(*unsent.values())}
        for request_id in [request_id for request_id in requests if self._results[request_id].cancelled()]:
            self._take_result(requests.pop(request_id))
        if not requests:
            return
        groups = [[request for request in group if request.id in requests] for group in unsent.values()]
        try:
            async for completions in self._engines.generate([group for group in groups if group]):
                for completion in completions:
                    result = self._take_result(requests.pop(completion.request_id))
                    if not result.cancelled():
                        result.set_result(completion)
        except Exception as error:
            for request in requests.values():
                result = self._take_result(request)
                if not result.cancelled():
                    result.set_exception(error)

    def _take_result(self, request: Request) -> asyncio.Future[Completion]:
        """Forgets a request that no engine has any longer, and returns the future that `submit` gave for it."""
        episode = request.episode
        if episode is not None:
            self._unanswered[episode] -= 1
            if not self._unanswered[episode]:
                del self._unanswered[episode]
                if episode in self._ended:
                    self._ended.remove(episode)
                    self._engines.end_episode(episode)
        return self._results.pop(request.id)

    def _abort_if_cancelled(self, request_id: int, result: asyncio.Future[Completion]) -> None:
        if result.cancelled():
            if not self._cancelled:
                _start(self._abort_cancelled(), self._aborts)
            self._cancelled.append(request_id)

    async def _abort_cancelled(self) -> None:
        """Aborts the requests that were cancelled together, until all of them have come back."""
        cancelled = self._cancelled
        self._cancelled = []
        while any(not stream.done() for stream in self._streams):  # they are all cancelled when the loop closes
            cancelled = [request_id for request_id in cancelled if request_id in self._results]
            if not cancelled:
                return
            await self._engines.abort(cancelled)
            await asyncio.sleep(_ABORT_AGAIN_SECONDS)


def _start(work: Coroutine[Any, Any, None], running: set[asyncio.Task[None]]) -> None:
    """Runs `work` as a task, which is in `running` until it ends."""
    task = asyncio.create_task(work)
    running.add(task)
    task.add_done_callback(running.discard)
