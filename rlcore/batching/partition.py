"""Cuts a batch into runs of neighbouring rows by token count, for ranks and for micro-batches.

An episode is never divided, since a loss may look at all of its tokens. A run pays for each of its prompts once.
Keeping the order keeps groups together, and lets the parts' results be joined by concatenation.
"""

from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise

from rlcore.batching.batch import Batch, offsets_of

Split = Callable[[Batch, int], list[range]]  # from a batch and a token budget to runs of rows


def split_by_budget(batch: Batch, budget: int) -> list[range]:
    """The fewest runs of at most `budget` tokens. An episode over the budget goes alone."""
    follows_same_prompt = batch.prompt_numbers == batch.prompt_numbers.roll(1)
    shared_tokens = batch.prompt_lengths * follows_same_prompt
    bounds = batch.episode_offsets
    first_rows = bounds[:-1]
    tokens_after_previous = offsets_of(batch.offsets.diff() - shared_tokens)[bounds].diff()
    tokens_alone = tokens_after_previous + shared_tokens[first_rows]

    starts: list[int] = []
    used = 0
    for row, added, alone in zip(
        first_rows.tolist(), tokens_after_previous.tolist(), tokens_alone.tolist(), strict=True
    ):
        used += added
        if not starts or used > budget:
            starts.append(row)
            used = alone
    return [range(start, end) for start, end in pairwise([*starts, len(batch)])]


def split_evenly(batch: Batch, parts: int, split: Split = split_by_budget) -> list[range]:
    """Exactly `parts` runs, the largest as small as can be by the count of `split`. The last ones may be empty."""
    budgets = range(len(batch) * max(batch.offsets.diff().tolist(), default=0) + 1)
    least = bisect_left(budgets, True, key=lambda budget: len(split(batch, budget)) <= parts)
    runs = split(batch, least)
    return runs + [range(0)] * (parts - len(runs))


def split_padded(batch: Batch, budget: int) -> list[range]:
    """The fewest runs of at most `budget` tokens when each run's rows are padded to its longest."""
    starts: list[int] = []
    longest = 0
    for row, length in enumerate(batch.offsets.diff().tolist()):
        longest = max(longest, length)
        if not starts or (row + 1 - starts[-1]) * longest > budget:
            starts.append(row)
            longest = length
    return [range(start, end) for start, end in pairwise([*starts, len(batch)])]
