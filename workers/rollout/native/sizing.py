"""How many pages the cache gets at each wake."""

from dataclasses import dataclass

from workers.memory.device import DeviceMemory


@dataclass(frozen=True)
class CacheSizer:
    memory: DeviceMemory
    token_bytes: int
    page_size: int
    longest_sequence: int
    max_sequences: int

    @property
    def fewest_pages(self) -> int:
        """Enough for one longest sequence, the scratch page, and a copy of a shared prompt's partial page."""
        return -(-self.longest_sequence // self.page_size) + 2

    def pages(self, planned_bytes: int) -> int:
        """The planned pages that fit in free memory: at least one longest sequence, and at most a full batch."""
        fit = min(planned_bytes, self.memory.spare()) // (self.page_size * self.token_bytes)
        return max(min(fit, self.max_sequences * self.fewest_pages + 1), self.fewest_pages)
