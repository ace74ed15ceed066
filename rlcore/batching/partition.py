"""Splits a batch into ranges of adjacent rows by token count, for ranks and for micro-batches.

An episode is never split, since a loss may look at all of its tokens. The part of a prompt that repeats the row
before it counts once in a range, so a range never packs into more tokens than it counts. Rows keep their order, so
groups stay together and the results of the parts can simply be concatenated.
"""

from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise

from rlcore.batching.batch import Batch, offsets_of

Split = Callable[[Batch, int], list[range]]  # from a batch and a token budget to ranges of rows


def split_by_budget(batch: Batch, budget: int) -> list[range]:
    """Returns the fewest ranges of at most `budget` tokens. An episode over the budget gets a range of its own."""
    shared_tokens = batch.repeated_lengths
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
    """Returns exactly `parts` ranges, with the largest as small as possible. The last ones may be empty.

    `split` decides how tokens are counted.
    """
    budgets = range(len(batch) * max(batch.offsets.diff().tolist(), default=0) + 1)
    smallest_budget = bisect_left(budgets, True, key=lambda budget: len(split(batch, budget)) <= parts)
    ranges = split(batch, smallest_budget)
    return ranges + [range(0)] * (parts - len(ranges))


def split_padded(batch: Batch, budget: int) -> list[range]:
    """Returns the fewest ranges of at most `budget` tokens, counting each row as padded to its range's longest."""
    starts: list[int] = []
    longest = 0
    for row, length in enumerate(batch.offsets.diff().tolist()):
        longest = max(longest, length)
        if not starts or (row + 1 - starts[-1]) * longest > budget:
            starts.append(row)
            longest = length
    return [range(start, end) for start, end in pairwise([*starts, len(batch)])]
