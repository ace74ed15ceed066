"""What the rest of this package needs of vLLM or SGLang."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rlcore.batching.kept_sets import KeptSets
from rlcore.errors import UserError, suggest
from rlcore.settings.schema.roles import ModelSettings
from rlcore.settings.schema.rollout import RolloutSettings
from rlcore.settings.verl_keys import ROLLOUT
from rlcore.types import ImageUse, SamplingParams
from workers.rollout.external.images import ProcessedImage

OnTokens = Callable[[Sequence[int]], Awaitable[None]]


@dataclass(frozen=True)
class EngineLaunch:
    """Everything needed to start vLLM or SGLang. Sizes are in bytes per GPU."""

    settings: RolloutSettings
    model_folder: str  # has a config and no weights, since those always come from the trainer
    model: ModelSettings
    images: ImageUse | None  # with them, `model_folder` has the tokenizer and the processor too
    placeholder_ids: tuple[int, ...]  # which are never sampled
    dtype: str
    longest_sequence: int
    devices: int
    on_gpu: bool
    weight_bytes: int
    token_bytes: int
    cache_bytes: int
    working_bytes: int  # on a GPU, these come out of the cache's
    free_bytes: int
    total_bytes: int

    def with_own_options(self, arguments: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
        """Adds the user's `engine_kwargs` to `arguments`. An option that is not in `known` is an error."""
        name = self.settings.name
        for option in self.settings.engine_options:
            if option not in known:
                raise UserError(
                    f"{ROLLOUT}.engine_kwargs.{name}.{option} is not an option of the installed {name}."
                    f"{suggest(option, known)}"
                )
        return arguments | self.settings.engine_options


@dataclass(frozen=True)
class PartialOutput:
    """The tokens of one call to the engine. It may end early, by an abort or at a stop token of the engine's own."""

    token_ids: list[int]
    logprobs: list[float]
    weight_versions: list[int]
    cached_tokens: int  # of the prompt, which were not prefilled
    kept_sets: KeptSets | None = None  # these two are as in `Completion`
    penalty_starts: list[int] | None = None


class Backend(Protocol):
    """An adapter for vLLM or SGLang, which starts awake.

    The caller aborts all requests before it changes the cache or the memory, and freezes them before it changes
    the weights.
    """

    async def generate(
        self,
        name: str,
        prompt_ids: list[int],
        images: Sequence[ProcessedImage],
        sampling: SamplingParams,
        seed: int,
        salt: str,
        on_tokens: OnTokens | None,
    ) -> PartialOutput:
        """Generates until the request ends or is aborted. Only requests with the same `salt` share cached prefixes.

        With `on_tokens` the engine streams, and `on_tokens` is given all of this call's tokens so far as they grow.
        """

    async def abort(self, names: list[str]) -> None: ...

    async def freeze(self) -> None:
        """Stops generating between two tokens. Each request stays in the engine and keeps its KV cache."""

    async def thaw(self) -> None: ...

    async def label_weights(self, version: int) -> None: ...

    async def drop_cache(self) -> None: ...

    async def sleep(self) -> None:
        """Frees the cache and the weights."""

    async def wake_weights(self) -> None: ...

    async def wake_cache(self) -> None: ...

    async def begin_sync(self) -> list[str]:
        """Starts a weight sync. Like `deliver` and `end_sync`, it returns the errors of the engine's ranks."""

    async def deliver(self, ipc_buckets: bytes) -> list[str]: ...

    async def end_sync(self) -> list[str]: ...
