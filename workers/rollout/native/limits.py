"""The limits on a step's size, and which of them to lower when generation runs out of memory."""

from dataclasses import dataclass
from typing import Literal

PAGE_SIZE = {"cuda": 64, "cpu": 16}  # tokens

# Bounds the logits, and the sampler's copies of them, that exist at once.
ROWS_SAMPLED_AT_ONCE = 256

# Bounds the states that a recurrent layer works on at once. It makes a few copies of them.
STATE_BYTES_AT_ONCE = 2**28

Stage = Literal["cache allocation", "prefill", "decoding", "sampling"]

# Work of this size or less needs little memory, and halving it for the rest of a run costs more than a smaller cache.
_SMALL_SIZE: dict[Stage, int] = {"prefill": 512, "decoding": 32, "sampling": 16}


@dataclass
class Work:
    """What the engine is doing, and on how many tokens or rows."""

    stage: Stage = "cache allocation"
    size: int = 0

    def begin(self, stage: Stage, size: int = 0) -> None:
        self.stage = stage
        self.size = size


@dataclass
class Limits:
    """The scheduler and the engine read these at every step. They only ever go down."""

    sequences: int  # running at once
    prefill_tokens: int  # in one pass
    sampled_rows: int = ROWS_SAMPLED_AT_ONCE
    cache_pages: int | None = None  # None until the cache has had to shrink

    def shrink(self, stage: Stage, size: int, sequences: int, cache_pages: int, fewest_pages: int) -> str | None:
        """Lowers one limit to below what was in use, since a limit that was not reached frees nothing.

        `stage` ran out of memory on `size` tokens or rows, with `sequences` running and a cache of `cache_pages`.
        Returns the new limit in words, or None if nothing is left to shrink.
        """
        can_halve = stage != "cache allocation" and size > 1
        if can_halve and size > _SMALL_SIZE[stage]:
            return self._halve(stage, size)
        if cache_pages > fewest_pages:
            self.cache_pages = max(cache_pages * 3 // 4, fewest_pages)
            return f"a KV cache of at most {self.cache_pages} pages, down from {cache_pages}"
        if can_halve:
            return self._halve(stage, size)
        if sequences > 1:
            return self._halve("decoding", sequences)
        return None

    def _halve(self, stage: Stage, size: int) -> str:
        half = size // 2
        if stage == "prefill":
            self.prefill_tokens = half
            return f"at most {half} tokens in a prefill pass, down from {size}"
        if stage == "sampling":
            self.sampled_rows = half
            return f"at most {half} rows sampled at once, down from {size}"
        self.sequences = half
        return f"at most {half} sequences at once, down from {size}"
