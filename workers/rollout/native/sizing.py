"""How many pages the cache gets at each wake, and how many recurrent states beside them."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from workers.memory.device import GIB, DeviceMemory
from workers.rollout.native.scheduling.states import FEWEST_STATES

# A CPU's cache grows with use. It grows this far to keep prefixes that no running sequence needs.
_CPU_PREFIX_BYTES = GIB


def most_states(max_sequences: int) -> int:
    """Enough for a full batch, and for a snapshot for each of its sequences."""
    return FEWEST_STATES + 2 * (max_sequences - 1)


def tokens_per_state(token_bytes: int, state_bytes: int, longest_sequence: int) -> int:
    """How a hybrid model's cache is divided: it has one state for this many tokens.

    The sequences' lengths are not known. This is the geometric mean of the length whose keys are as large as a state
    and of the longest, so that neither short nor long sequences leave most of the cache unused.
    """
    return max(min(math.isqrt(state_bytes * longest_sequence // token_bytes), longest_sequence // 2), 1)


@dataclass(frozen=True)
class CacheSizer:
    memory: DeviceMemory
    token_bytes: int
    page_size: int
    longest_sequence: int
    max_sequences: int
    state_bytes: int = 0  # of one sequence, in a hybrid model's recurrent layers

    @property
    def fewest_pages(self) -> int:
        """Enough for one longest sequence, the scratch page, and a cached page that it copies from."""
        return -(-self.longest_sequence // self.page_size) + 2

    @property
    def soft_limit(self) -> int | None:
        """The pages that cached prefixes may always fill. None on a GPU, whose whole cache is allocated at once."""
        if self.memory.device.type != "cpu":
            return None
        return _CPU_PREFIX_BYTES // (self.page_size * self.token_bytes)

    @property
    def soft_state_limit(self) -> int | None:
        """Like `soft_limit`, for snapshots of a hybrid model's states."""
        return _CPU_PREFIX_BYTES // self.state_bytes if self.memory.device.type == "cpu" else None

    def pages(self, planned_bytes: int) -> int:
        """The planned pages that fit in free memory: at least one longest sequence, and at most a full batch.

        They leave room for their `states`.
        """
        room = min(planned_bytes, self.memory.spare())
        page_counts = range(self.fewest_pages, self.max_sequences * self.fewest_pages + 2)
        return page_counts[max(bisect_right(page_counts, room, key=self._bytes) - 1, 0)]

    def states(self, pages: int) -> int:
        """The slots for recurrent states that go with `pages`."""
        tokens = max(pages - self.fewest_pages, 0) * self.page_size
        further = tokens // tokens_per_state(self.token_bytes, self.state_bytes, self.longest_sequence)
        return min(FEWEST_STATES + further, most_states(self.max_sequences))

    def _bytes(self, pages: int) -> int:
        return pages * self.page_size * self.token_bytes + self.states(pages) * self.state_bytes
