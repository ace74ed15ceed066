"""Allocates the pages of the KV cache, and remembers which tokens they hold so that later requests can reuse them."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

# Rows that only pad a CUDA graph's batch write here. It is never handed out.
SCRATCH_PAGE = 0

TOKEN_BYTES = np.dtype(np.int64).itemsize


@dataclass(frozen=True)
class CachedPrefix:
    """Where the first `length` tokens of a sequence already are in the cache."""

    length: int
    full_pages: list[int]  # to be shared
    partial_page: int | None  # begins with the remaining tokens. They must be copied, since other tokens may follow


@dataclass(slots=True)
class _Node:
    """A page in the prefix tree. The pages that may follow it are keyed by the bytes of their token ids."""

    page: int
    children: dict[bytes, "_Node"] = field(default_factory=dict)
    sorted_keys: list[bytes] = field(default_factory=list)

    def closest_page(self, key: bytes) -> tuple[int, int | None]:
        """The most tokens that a child begins with as `key` does, and that child's page if there are any."""
        index = bisect_left(self.sorted_keys, key)
        best: tuple[int, int | None] = (0, None)
        for neighbour in self.sorted_keys[max(index - 1, 0) : index + 1]:
            length = common_tokens(key, neighbour)
            if length > best[0]:
                best = (length, self.children[neighbour].page)
        return best


class PagePool:
    """A page is in use, idle or empty. An idle page is in the prefix tree, but no sequence refers to it.

    Idle pages count as free, and the least recently used is evicted first. A page in the tree may still be appended
    to by the sequence that took it, so only full pages are shared.
    """

    def __init__(self, pages: int, page_size: int, soft_limit: int | None = None) -> None:
        """Beyond `soft_limit` pages and twice the most in use, it evicts a page rather than fill one more."""
        self.page_size = page_size
        self.high_water_mark = SCRATCH_PAGE + 1  # no page from here on has been used, so a CPU need not allocate it
        self.size = pages
        self._least_soft_limit = pages if soft_limit is None else min(soft_limit, pages)
        self._soft_limit = self._least_soft_limit
        self._reference_counts = [0] * pages
        self._empty: list[int] = []  # below the high-water mark
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._root = _Node(SCRATCH_PAGE)
        self._places: dict[int, tuple[_Node, bytes]] = {}  # the parent and the key of each page in the tree

    @property
    def free(self) -> int:
        return max(self.size - self.high_water_mark, 0) + len(self._empty) + len(self._idle)

    @property
    def in_use(self) -> int:
        return self.size - self.free

    def is_idle(self, page: int) -> bool:
        return page in self._idle

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def take(self, count: int) -> list[int]:
        """Hands out `count` pages to write to. At least as many must be free."""
        self._soft_limit = min(max(self._soft_limit, 2 * (self.in_use + count)), self.size)
        return self.share([self._take_one() for _ in range(count)])

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._reference_counts[page] += 1
            self._idle.pop(page, None)
        return list(pages)

    def release(self, pages: list[int]) -> None:
        """Drops a reference to each page. The last ones are evicted first, since they are useless without the rest."""
        for page in reversed(pages):
            self._reference_counts[page] -= 1
            if self._reference_counts[page]:
                continue
            if page in self._places:
                self._idle[page] = None
            else:
                self._empty.append(page)

    def find(self, token_ids: np.ndarray) -> CachedPrefix:
        """The longest prefix of `token_ids` [tokens] that the cache holds."""
        node = self._root
        full_pages: list[int] = []
        for key in self._keys(token_ids):
            child = node.children.get(key)
            if child is None or len(key) < self.page_size * TOKEN_BYTES:
                length, page = node.closest_page(key)
                return CachedPrefix(len(full_pages) * self.page_size + length, full_pages, page)
            full_pages.append(child.page)
            node = child
        return CachedPrefix(len(token_ids), full_pages, None)

    def remember(self, token_ids: np.ndarray, pages: list[int]) -> list[int]:
        """Records that `pages`, which are in use, hold `token_ids` [tokens].

        Where another page has the same tokens already, the tree keeps that one. Returns the pages that it has.
        """
        node = self._root
        kept = []
        for key, page in zip(self._keys(token_ids), pages, strict=False):
            child = node.children.get(key)
            if child is None:
                self._forget(page)  # It may be in the tree with fewer tokens.
                child = node.children[key] = _Node(page)
                insort(node.sorted_keys, key)
                self._places[page] = (node, key)
            kept.append(child.page)
            node = child
        return kept

    def forget_all(self) -> None:
        """Empties the prefix tree. Pages that are in use stay with their sequences."""
        self._empty += self._idle
        self._idle.clear()
        self._places.clear()
        self._soft_limit = self._least_soft_limit
        self._root = _Node(SCRATCH_PAGE)

    def _take_one(self) -> int:
        filled = self.high_water_mark - len(self._empty)
        if filled >= self._soft_limit:
            page, _ = self._idle.popitem(last=False)
            self._forget(page)
            return page
        if self._empty:
            return self._empty.pop()
        self.high_water_mark += 1
        return self.high_water_mark - 1

    def _forget(self, page: int) -> None:
        """Takes a page out of the tree. Any pages below it can no longer be found, and are evicted in their turn."""
        if page in self._places:
            parent, key = self._places.pop(page)
            del parent.children[key]
            del parent.sorted_keys[bisect_left(parent.sorted_keys, key)]

    def _keys(self, token_ids: np.ndarray) -> Iterable[bytes]:
        """The bytes of each page's share of `token_ids` [tokens]."""
        data = token_ids.astype(np.int64, copy=False).tobytes()
        size = self.page_size * TOKEN_BYTES
        return (data[start : start + size] for start in range(0, len(data), size))


def common_tokens(first: bytes, second: bytes) -> int:
    """How many tokens two keys begin with alike."""
    size = min(len(first), len(second))
    differing_bits = int.from_bytes(first[:size], "big") ^ int.from_bytes(second[:size], "big")
    bytes_from_first_difference = -(-differing_bits.bit_length() // 8)
    return (size - bytes_from_first_difference) // TOKEN_BYTES
