"""Sizes an update's micro-batches: the token budget, how many layers are recomputed, and what is kept between them."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

# Beyond this, a larger micro-batch is no faster.
LARGEST_BUDGET = {"cuda": 16384, "cpu": 2048}
# Below this, FSDP's fixed cost for each micro-batch is estimated to outweigh recomputation.
USEFUL_BUDGET = {"cuda": 4096, "cpu": 1024}
# Budgets are multiples of this, so that a little more or less free memory does not change them.
BUDGET_STEP = 1024


class Kept(Enum):
    """What a sharded model keeps whole on each rank from one micro-batch of an update to the next."""

    NOTHING = "nothing"
    WEIGHTS = "weights"
    WEIGHTS_AND_GRADIENT = "weights and gradient"

    @property
    def weights(self) -> bool:
        return self is not Kept.NOTHING

    @property
    def gradient(self) -> bool:
        return self is Kept.WEIGHTS_AND_GRADIENT


@dataclass(frozen=True)
class UpdateSize:
    token_budget: int
    recomputed_layers: int
    kept: Kept = Kept.NOTHING

    def __str__(self) -> str:
        layers = self.recomputed_layers
        noun = "layer" if layers == 1 else "layers"
        how = f"with recomputation of {layers} {noun}" if layers else "without recomputation"
        if self.kept.weights:
            reduces = " and reducing its gradient" if self.kept.gradient else ""
            how += f", gathering its weights{reduces} once an update"
        return f"micro-batches of up to {self.token_budget:,} tokens, {how}"


def size_update(
    fits: Callable[[int, int], bool],
    *,
    layers: int,
    device_type: str,
    longest_sequence: int,
    budget: int | None,
    recompute: bool | None,
) -> UpdateSize:
    """Recomputes the fewest layers with which a useful micro-batch fits, and then takes the largest that does.

    `fits` takes a number of tokens and of recomputed layers. `budget` and `recompute` are the user's settings. They
    do not change the result, so on a GPU they give way where they would run out of memory.
    """
    on_gpu = device_type == "cuda"
    if recompute:
        recomputed = layers
    elif recompute is False and (not on_gpu or fits(longest_sequence, 0)):
        recomputed = 0
    else:
        tokens = max(longest_sequence, budget or USEFUL_BUDGET[device_type])
        recomputed = next((count for count in range(layers) if fits(tokens, count)), layers)
    if budget is None or on_gpu:
        budget = largest_budget(lambda tokens: fits(tokens, recomputed), budget or LARGEST_BUDGET[device_type])
    return UpdateSize(budget, recomputed)


def largest_budget(fits: Callable[[int], bool], limit: int) -> int:
    """`limit` if it fits, and otherwise the largest round number that does, or the smallest if none does."""
    if limit <= BUDGET_STEP or fits(limit):
        return limit
    fitting = bisect_left(range(BUDGET_STEP, limit, BUDGET_STEP), True, key=lambda tokens: not fits(tokens))
    return max(fitting, 1) * BUDGET_STEP
