"""An update's token budget during a run. It shrinks after running out of memory, and may grow until then."""

from dataclasses import dataclass, replace

from workers.memory.planning.sizes import BUDGET_STEP, Kept, UpdateSize

# Another micro-batch of as many tokens may keep more copies of its prompts' keys.
_HEADROOM = 0.85


@dataclass(frozen=True)
class MeasuredPass:
    """A micro-batch that ran with the gradient and the optimizer's state in place. Sizes are in bytes."""

    tokens: int
    resident: int  # what does not depend on the micro-batch
    peak: int


class TokenBudget:
    def __init__(self, size: UpdateSize, *, limit: int, layers: int, longest_sequence: int) -> None:
        """The budget starts at `size`, and never grows beyond `limit`."""
        self.size = size
        self._limit = limit
        self._layers = layers
        self._longest_sequence = longest_sequence

    @property
    def may_grow(self) -> bool:
        return self.size.token_budget < self._limit

    def affordable(self, measured: MeasuredPass, room: int) -> int:
        """The budget with which the peak would stay within `room`. It is at most twice what was measured.

        All working memory is taken to grow with the tokens, which overstates it. A pass that was smaller than the
        longest sequence says too little, and gives 0.
        """
        if measured.tokens < self._longest_sequence:
            return 0
        factor = _HEADROOM * (room - measured.resident) / max(measured.peak - measured.resident, 1)
        return int(measured.tokens * min(factor, 2)) // BUDGET_STEP * BUDGET_STEP

    def grow_to(self, tokens: int) -> None:
        self.size = replace(self.size, token_budget=max(self.size.token_budget, min(tokens, self._limit)))

    def shrink(self, longest_row: int) -> bool:
        """Takes the next step to use less memory, or returns False if none is left. The budget never grows again.

        It first keeps nothing between micro-batches. It then halves the budget while that makes the largest micro-batch
        smaller, and at last recomputes all layers.
        """
        self._limit = 0
        if self.size.kept is not Kept.NOTHING:
            self.size = replace(self.size, kept=Kept.NOTHING)
        elif self.size.token_budget > longest_row:
            self.size = replace(self.size, token_budget=max(self.size.token_budget // 2, longest_row))
        elif self.size.recomputed_layers < self._layers:
            self.size = replace(self.size, recomputed_layers=self._layers)
        else:
            return False
        return True
