"""Allocates the slots that hold a hybrid model's recurrent states, and keeps snapshots for later requests."""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict

import numpy as np

from workers.rollout.native.scheduling.pages import TOKEN_BYTES, common_tokens

SCRATCH_STATE = 0  # Rows that only pad a CUDA graph's batch write here.
ZERO_STATE = 1  # The state before any token, which nothing overwrites.
RESERVED_STATES = 2
FEWEST_STATES = RESERVED_STATES + 2  # one sequence and one snapshot

_SLOTS_PER_SNAPSHOT = 8  # Running sequences leave at least one slot in this many to snapshots.


class StatePool:
    """A slot is in use, idle or empty. An idle slot has a snapshot: the state after some tokens, under their ids.

    Idle slots count as free, and the least recently used is evicted first. A snapshot is never written to, so a
    sequence that starts from one gets a slot of its own.
    """

    def __init__(self, slots: int, soft_limit: int | None = None) -> None:
        """Beyond `soft_limit` slots and twice the most in use, it evicts a snapshot rather than fill one more."""
        self.size = slots
        self.high_water_mark = RESERVED_STATES  # no slot from here on has been used, so a CPU need not allocate it
        usable = slots - RESERVED_STATES
        self.most_running = max(usable - max(usable // _SLOTS_PER_SNAPSHOT, 1), 0)
        self._soft_limit = slots if soft_limit is None else min(soft_limit, slots)
        self._empty: list[int] = []  # below the high-water mark
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._slots: dict[bytes, int] = {}  # of the snapshots, by the bytes of their token ids
        self._keys: dict[int, bytes] = {}  # by slot
        self._sorted_keys: list[bytes] = []

    @property
    def free(self) -> int:
        return max(self.size - self.high_water_mark, 0) + len(self._empty) + len(self._idle)

    def take(self) -> int:
        """Hands out a slot to write to. One must be free."""
        self._soft_limit = min(max(self._soft_limit, 2 * (self.size - self.free + 1)), self.size)
        if self.high_water_mark - len(self._empty) >= self._soft_limit:
            slot, _ = self._idle.popitem(last=False)
            key = self._keys.pop(slot)
            del self._slots[key]
            del self._sorted_keys[bisect_left(self._sorted_keys, key)]
            return slot
        if self._empty:
            return self._empty.pop()
        self.high_water_mark += 1
        return self.high_water_mark - 1

    def hold(self, slot: int) -> list[int]:
        """Keeps a snapshot from being evicted. Returns the slots to `release`: none if it was not idle.

        The last free slot is not held. `take` then hands it out with the snapshot still in it.
        """
        if slot not in self._idle or self.free == 1:
            return []
        del self._idle[slot]
        return [slot]

    def release(self, slots: list[int]) -> None:
        for slot in slots:
            if slot in self._keys:
                self._idle[slot] = None
            else:
                self._empty.append(slot)

    def find(self, token_ids: np.ndarray) -> tuple[int, int]:
        """The length of the longest prefix of `token_ids` [tokens] that has a snapshot, and the snapshot's slot."""
        key = _key(token_ids)
        while index := bisect_right(self._sorted_keys, key):
            # Any snapshot that begins the key also begins the one that is sorted just before the key.
            before = self._sorted_keys[index - 1]
            if key.startswith(before):
                return len(before) // TOKEN_BYTES, self._slots[before]
            key = key[: common_tokens(key, before) * TOKEN_BYTES]
        return 0, ZERO_STATE

    def remember(self, token_ids: np.ndarray, slot: int) -> None:
        """Makes `slot`, which is in use, the snapshot after `token_ids` [tokens], unless there is one already."""
        key = _key(token_ids)
        if key and key not in self._slots:
            self._slots[key] = slot
            self._keys[slot] = key
            insort(self._sorted_keys, key)

    def forget_all(self) -> None:
        """Drops every snapshot. Slots that are in use stay with their sequences."""
        self._empty += self._idle
        self._idle.clear()
        self._slots.clear()
        self._keys.clear()
        self._sorted_keys.clear()


def _key(token_ids: np.ndarray) -> bytes:
    return token_ids.astype(np.int64, copy=False).tobytes()
