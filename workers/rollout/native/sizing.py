"""How many pages the cache gets at each wake."""

from dataclasses import dataclass

from rlcore.errors import UserError
from workers.memory import GIB, DeviceMemory


@dataclass(frozen=True)
class CacheSizer:
    memory: DeviceMemory
    utilization: float | None
    weight_bytes: int
    token_bytes: int
    page_size: int
    longest_sequence: int
    max_sequences: int

    def pages(self) -> int:
        """As many as fit, but no more than a full batch of the longest sequences can use."""
        page_bytes = self.page_size * self.token_bytes
        per_sequence = -(-self.longest_sequence // self.page_size)
        fit = self.memory.for_cache(self.utilization, self.weight_bytes) // page_bytes
        # One more page is scratch, and one is for the copy of a shared prompt's partial page.
        if fit < per_sequence + 2:
            raise UserError(
                f"The engine's cache needs {(per_sequence + 2) * page_bytes / GIB:.3g} GiB for one sequence of "
                f"{self.longest_sequence} tokens, and {max(fit, 0) * page_bytes / GIB:.3g} GiB is left for it.\n"
                "Raise or unset actor_rollout_ref.rollout.gpu_memory_utilization, lower "
                "data.max_response_length, or shard the trainer over more devices."
            )
        return min(fit, self.max_sequences * (per_sequence + 2) + 1)
