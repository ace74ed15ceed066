"""What every rollout engine offers."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Protocol

import torch

from rlcore.types import Completion, Metrics, Request
from workers.weight_sync.buckets import Bucket


@dataclass(frozen=True)
class Footprint:
    """An engine's bytes on one device."""

    weights: int
    token: int  # of cache
    keeps_weights: bool  # they are there from the start. If not, sleep drops them, and `load_weights` precedes `wake`
    processes: int = 0  # what it will hold outside the worker, even asleep
    working: int = 0  # what it takes out of the cache's share on a GPU, for a full batch's activations


class RolloutEngine(Protocol):
    """No coroutine blocks the event loop, and none waits for requests to finish.

    Workers that share an engine all make each call but `generate` and `abort`.
    """

    dtype: torch.dtype  # of the weights that it takes
    footprint: Footprint
    notes: list[str]  # for the user, at start-up

    @property
    def out_of_memory_errors(self) -> int:
        """How often it has run out of memory and gone on with less."""

    def take_metrics(self) -> Metrics:
        """Describes its work since the last call."""

    def start(self, cache_bytes: int) -> None:
        """Called once, on the device's thread, when the trainer's models are in place. It ends asleep."""

    async def generate(self, request: Request) -> Completion:
        """A request made while the engine is asleep or paused waits.

        It ends at a stop token, or at the token with which its `StopMatcher` matches, and keeps that token. The first
        request with stop strings loads the tokenizer, which is the one time that the event loop is held up.
        """

    async def abort(self, request_id: int) -> None:
        """The request's `generate` returns the tokens so far. An unknown id is ignored."""

    async def pause(self) -> None:
        """Stops between tokens, and keeps the requests."""

    async def resume(self) -> None: ...

    async def sleep(self) -> None:
        """Frees the cache, and the weights too unless `footprint.keeps_weights`.

        Unfinished requests go on after `wake`, from a new prefill.
        """

    async def wake(self) -> None: ...

    async def load_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        """Replaces every parameter, or fails and names one. `buckets` is read on the device's thread.

        A request in progress keeps its cache. No new one sees a cache that the old weights made.
        """


def check_request(request: Request, longest_sequence: int, in_flight: Container[int]) -> None:
    prompt, response = len(request.prompt_ids), request.sampling.max_tokens
    if not prompt or response < 1 or prompt + response > longest_sequence:
        raise ValueError(
            f"Request {request.id} is for {prompt} + {response} tokens. Each part needs at least one, "
            f"and the two may have {longest_sequence}."
        )
    if request.id in in_flight:
        raise ValueError(f"Request {request.id} is in flight already.")
