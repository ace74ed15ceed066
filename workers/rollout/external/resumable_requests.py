"""Keeps requests alive across pauses, sleep and new weights, whatever the engine does with its own."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from rlcore.batching.kept_sets import KeptSets
from rlcore.types import Completion, FinishReason, Request
from workers.rollout.external.backend import Backend
from workers.rollout.external.images import RequestImages
from workers.rollout.stop_strings import StopMatcher, StopMatchers

_ABORT_AGAIN_SECONDS = 0.1  # an abort may overtake its request on the way into the engine


@dataclass
class _RequestState:
    may_run: asyncio.Event = field(default_factory=asyncio.Event)
    aborted: bool = False
    attempt: str | None = None  # the engine's name for it, while it is there


class ResumableRequests:
    """Pausing aborts in-flight requests. Each is then resubmitted with its prompt, its images and its tokens so far.

    The engines seed each token by its position, so a pause changes no sample. `freeze` stops generation without
    aborting anything.

    The engines have no tokenizer. So a request with stop strings streams its tokens, and is aborted once they match.
    The few that the engine has sampled by then are dropped.
    """

    def __init__(self, backend: Backend, stop_matchers: StopMatchers, images: RequestImages | None) -> None:
        self._backend = backend
        self._stop_matchers = stop_matchers
        self._images = images
        self._requests: dict[int, _RequestState] = {}
        self._attempt_numbers = count()
        self.running = False
        self._frozen = False
        self._pauses = 0
        self.syncs = 0  # the caches' salt, so that no request reuses a prefix or an image that older weights computed

    async def generate(self, request: Request) -> Completion:
        matcher = self._stop_matchers.for_request(request.sampling)
        state = self._requests[request.id] = _RequestState()
        tokens: list[int] = []
        logprobs: list[float] = []
        versions: list[int] = []
        kept_sets: list[KeptSets] = []
        penalty_starts: list[int] = []
        cached_tokens = 0
        try:
            images = await self._images.process(request) if self._images else []
            while not (reason := _finish_reason(request, tokens, matcher, state.aborted)):
                if not self.running:
                    state.may_run.clear()
                    await state.may_run.wait()
                    continue
                sampling = replace(request.sampling, max_tokens=request.sampling.max_tokens - len(tokens))
                prompt = request.prompt_ids + tokens
                pauses = self._pauses
                # The name ends in a dot, because SGLang aborts every name that begins with the given one.
                state.attempt = f"{next(self._attempt_numbers)}."
                on_tokens = partial(self._abort_at_match, state.attempt, matcher, len(tokens)) if matcher else None
                attempt = await self._backend.generate(
                    state.attempt, prompt, images, sampling, request.seed, str(self.syncs), on_tokens
                )
                state.attempt = None
                if not (attempt.token_ids or state.aborted or pauses != self._pauses):
                    raise RuntimeError(f"The engine gave request {request.id} no token.")
                if not tokens:
                    cached_tokens = attempt.cached_tokens
                tokens += attempt.token_ids
                logprobs += attempt.logprobs
                versions += attempt.weight_versions
                penalty_starts += attempt.penalty_starts or []
                kept_sets.append(attempt.kept_sets or KeptSets.unrecorded(len(attempt.token_ids)))
                if matcher and matcher.read(tokens[matcher.length :]):
                    del tokens[matcher.length :], logprobs[matcher.length :], versions[matcher.length :]
        finally:
            state.attempt = None
            del self._requests[request.id]
        return Completion(
            request_id=request.id,
            token_ids=tokens,
            logprobs=logprobs,
            weight_versions=versions,
            finish_reason=reason,
            cached_tokens=cached_tokens,
            kept_sets=KeptSets.join(kept_sets).head(len(tokens)) if request.sampling.records_kept_sets else None,
            penalty_starts=penalty_starts[: len(tokens)] or None,
        )

    async def abort(self, request_id: int) -> None:
        if state := self._requests.get(request_id):
            state.aborted = True
            state.may_run.set()
            await self._abort_attempts([state])

    async def pause(self) -> None:
        """Aborts every request in the engine, and waits until they have all left it."""
        self.running = False
        self._pauses += 1
        await self._thaw()  # SGLang cannot abort a request while it is frozen
        await self._abort_attempts(list(self._requests.values()))

    async def freeze(self) -> None:
        self.running = False
        if not self._frozen:
            self._frozen = True
            await self._backend.freeze()

    async def resume(self) -> None:
        await self._thaw()
        self.running = True
        for state in self._requests.values():
            state.may_run.set()

    async def _abort_at_match(self, attempt: str, matcher: StopMatcher, earlier: int, token_ids: Sequence[int]) -> None:
        """`token_ids` are the attempt's so far. They follow the `earlier` tokens of the request's other attempts."""
        if not matcher.matched and matcher.read(token_ids[matcher.length - earlier :]):
            await self._backend.abort([attempt])

    async def _thaw(self) -> None:
        if self._frozen:
            self._frozen = False
            await self._backend.thaw()

    async def _abort_attempts(self, states: list[_RequestState]) -> None:
        while attempts := [state.attempt for state in states if state.attempt]:
            await self._backend.abort(attempts)
            for _ in range(20):
                if any(state.attempt for state in states):
                    await asyncio.sleep(_ABORT_AGAIN_SECONDS / 20)


def _finish_reason(
    request: Request, tokens: list[int], matcher: StopMatcher | None, aborted: bool
) -> FinishReason | None:
    if (tokens and tokens[-1] in request.sampling.stop_ids) or (matcher and matcher.matched):
        return "stop"
    if len(tokens) >= request.sampling.max_tokens:
        return "length"
    return "abort" if aborted else None
