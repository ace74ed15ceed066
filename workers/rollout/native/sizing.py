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

    def pages(self, planned_bytes: int) -> int:
        """As many as were planned and are free, for at least one longest sequence and at most a full batch of them."""
        fit = min(planned_bytes, self.memory.spare()) // (self.page_size * self.token_bytes)
        # One more page is scratch, and one is for the copy of a shared prompt's partial page.
        per_sequence = -(-self.longest_sequence // self.page_size) + 2
        return max(min(fit, self.max_sequences * per_sequence + 1), per_sequence)
