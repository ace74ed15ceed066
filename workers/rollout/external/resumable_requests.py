"""Keeps requests alive across pauses, sleep and new weights, whatever the engine does with its own."""

import asyncio
from dataclasses import dataclass, field, replace
from itertools import count

from rlcore.types import Completion, FinishReason, Request
from workers.rollout.external.backend import Backend

_ABORT_AGAIN_SECONDS = 0.1  # an abort may overtake its request on the way into the engine


@dataclass
class _Flight:
    may_go: asyncio.Event = field(default_factory=asyncio.Event)
    aborted: bool = False
    leg: str | None = None  # the engine's name for it, while it is there


class Flights:
    """A request is flown in legs. `ground` aborts them, and each then goes on from its prompt and its tokens so far.

    The engines seed a token by its position, so a stop changes no draw. `freeze` ends no leg.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._flights, self._leg_numbers = backend, dict[int, _Flight](), count()
        self.cleared, self._frozen, self._groundings = False, False, 0
        self.syncs = 0  # so that no leg starts from a prefix that other weights cached

    async def generate(self, request: Request) -> Completion:
        flight = self._flights[request.id] = _Flight()
        tokens, logprobs, versions = list[int](), list[float](), list[int]()
        try:
            while not (reason := _finish_reason(request, tokens, flight.aborted)):
                if not self.cleared:
                    flight.may_go.clear()
                    await flight.may_go.wait()
                    continue
                sampling = replace(request.sampling, max_tokens=request.sampling.max_tokens - len(tokens))
                prompt, groundings = request.prompt_ids + tokens, self._groundings
                flight.leg = f"{next(self._leg_numbers)}."  # SGLang aborts every name that begins with the given one
                leg = await self._backend.generate(flight.leg, prompt, sampling, request.seed, str(self.syncs))
                flight.leg = None
                if not (leg.token_ids or flight.aborted or groundings != self._groundings):
                    raise RuntimeError(f"The engine gave request {request.id} no token.")
                tokens += leg.token_ids
                logprobs += leg.logprobs
                versions += leg.weight_versions
        finally:
            flight.leg = None
            del self._flights[request.id]
        return Completion(request.id, tokens, logprobs, versions, reason)

    async def abort(self, request_id: int) -> None:
        if flight := self._flights.get(request_id):
            flight.aborted = True
            flight.may_go.set()
            await self._land([flight])

    async def ground(self) -> None:
        """Returns when the engine has no request."""
        self.cleared = False
        self._groundings += 1
        await self._thaw()  # a frozen SGLang ends no request
        await self._land(list(self._flights.values()))

    async def freeze(self) -> None:
        self.cleared = False
        if not self._frozen:
            self._frozen = True
            await self._backend.freeze()

    async def clear(self) -> None:
        await self._thaw()
        self.cleared = True
        for flight in self._flights.values():
            flight.may_go.set()

    async def _thaw(self) -> None:
        if self._frozen:
            self._frozen = False
            await self._backend.thaw()

    async def _land(self, flights: list[_Flight]) -> None:
        while legs := [flight.leg for flight in flights if flight.leg]:
            await self._backend.abort(legs)
            for _ in range(20):
                if any(flight.leg for flight in flights):
                    await asyncio.sleep(_ABORT_AGAIN_SECONDS / 20)


def _finish_reason(request: Request, tokens: list[int], aborted: bool) -> FinishReason | None:
    if tokens and tokens[-1] in request.sampling.stop_ids:
        return "stop"
    if len(tokens) >= request.sampling.max_tokens:
        return "length"
    return "abort" if aborted else None
