"""Counts who holds each page of the cache."""

from collections.abc import Iterable

# Rows that only pad a CUDA graph's batch write here. It is never handed out.
SCRATCH_PAGE = 0


class PagePool:
    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self.reach = 0  # no page from here on has been handed out
        self._holders = [0] * pages
        self._free = list(range(pages - 1, SCRATCH_PAGE, -1))  # lowest first, so a CPU's cache stays small

    @property
    def free(self) -> int:
        return len(self._free)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def take(self, count: int) -> list[int]:
        pages = [self._free.pop() for _ in range(count)]
        self.reach = max(self.reach, max(pages, default=0) + 1)
        return self.share(pages)

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._holders[page] += 1
        return list(pages)

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)
