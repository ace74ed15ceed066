"""What every rollout engine offers."""

from collections.abc import Iterable
from typing import Protocol

import torch

from rlcore.types import Completion, Request
from workers.weights import Bucket


class RolloutEngine(Protocol):
    """An engine starts asleep. No method blocks the event loop, and none waits for requests to finish."""

    dtype: torch.dtype  # of the weights that it takes
    notes: list[str]  # for the user, at start-up

    async def generate(self, request: Request) -> Completion:
        """A request made while the engine is asleep or paused waits."""

    async def abort(self, request_id: int) -> None:
        """The request's `generate` returns the tokens so far. An unknown id is ignored."""

    async def pause(self) -> None:
        """Stops between tokens, and keeps the requests and their cache."""

    async def resume(self) -> None: ...

    async def sleep(self) -> None:
        """Frees the cache. Unfinished requests go on after `wake`, from a new prefill."""

    async def wake(self) -> None: ...

    async def load_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        """Replaces every parameter, or fails and names one. `buckets` is read on the device's thread.

        No new request sees a cache that the old weights made.
        """
