"""Allocates the pages of the KV cache, and counts the references to each."""

from collections.abc import Iterable

# Rows that only pad a CUDA graph's batch write here. It is never handed out.
SCRATCH_PAGE = 0


class PagePool:
    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self.high_water_mark = 0  # one more than the highest page that has been allocated
        self._reference_counts = [0] * pages
        self._free = list(range(pages - 1, SCRATCH_PAGE, -1))  # lowest first, so a CPU's cache stays small

    @property
    def free(self) -> int:
        return len(self._free)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def take(self, count: int) -> list[int]:
        pages = [self._free.pop() for _ in range(count)]
        self.high_water_mark = max(self.high_water_mark, max(pages, default=0) + 1)
        return self.share(pages)

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._reference_counts[page] += 1
        return list(pages)

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._reference_counts[page] -= 1
            if not self._reference_counts[page]:
                self._free.append(page)
