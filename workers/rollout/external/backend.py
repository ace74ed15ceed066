"""What the rest of this package needs of vLLM or SGLang."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

from rlcore.errors import UserError, suggest
from rlcore.settings.schema.roles import RolloutSettings
from rlcore.settings.verl_keys import ROLLOUT
from rlcore.types import SamplingParams


@dataclass(frozen=True)
class EngineLaunch:
    """Sizes are in bytes, on one device."""

    settings: RolloutSettings
    model_folder: str  # has a config and no weights, since those always come from the trainer
    trust_remote_code: bool
    float32_output_layer: bool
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
        """Adds the user's `engine_kwargs`, of which the engine takes the `known`."""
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


class Backend(Protocol):
    """It starts awake. No leg is in it when its cache or memory change. When its weights do, any legs are frozen."""

    async def generate(
        self, name: str, prompt_ids: list[int], sampling: SamplingParams, seed: int, salt: str
    ) -> PartialOutput:
        """Legs share cached prefixes only if they have one `salt`."""

    async def abort(self, names: list[str]) -> None: ...

    async def freeze(self) -> None:
        """Stops between tokens. Each leg keeps its place and its cache."""

    async def thaw(self) -> None: ...

    async def label_weights(self, version: int) -> None: ...

    async def drop_cache(self) -> None: ...

    async def sleep(self) -> None:
        """Frees the cache and the weights."""

    async def wake_weights(self) -> None: ...

    async def wake_cache(self) -> None: ...

    async def begin_sync(self) -> list[str]:
        """This and the next two return the faults that the engine's ranks found."""

    async def deliver(self, ipc_buckets: bytes) -> list[str]: ...

    async def end_sync(self) -> list[str]: ...
