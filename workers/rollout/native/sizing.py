"""How many pages the cache gets at each wake."""

from dataclasses import dataclass

from workers.memory.device import GIB, DeviceMemory

# A CPU's cache grows with use. It grows this far to keep prefixes that no running sequence needs.
_CPU_PREFIX_BYTES = GIB


@dataclass(frozen=True)
class CacheSizer:
    memory: DeviceMemory
    token_bytes: int
    page_size: int
    longest_sequence: int
    max_sequences: int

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

    def pages(self, planned_bytes: int) -> int:
        """The planned pages that fit in free memory: at least one longest sequence, and at most a full batch."""
        fit = min(planned_bytes, self.memory.spare()) // (self.page_size * self.token_bytes)
        return max(min(fit, self.max_sequences * self.fewest_pages + 1), self.fewest_pages)
