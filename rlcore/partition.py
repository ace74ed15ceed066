"""Cuts a batch into runs of neighbouring rows by token count, for ranks and for micro-batches.

A run pays for each of its prompts once. Keeping the order keeps groups together, and lets the
parts' results be joined by concatenation.
"""

from bisect import bisect_left
from itertools import pairwise

from rlcore.batch import Batch


def split_by_budget(batch: Batch, budget: int) -> list[range]:
    """The fewest runs of at most `budget` tokens. A row over the budget goes alone."""
    starts: list[int] = []
    used, previous_group = 0, None
    rows = zip(batch.groups.tolist(), batch.prompt_lengths.tolist(), batch.response_lengths.tolist(), strict=True)
    for row, (group, prompt, response) in enumerate(rows):
        used += response if group == previous_group else prompt + response
        if not starts or used > budget:
            starts.append(row)
            used = prompt + response
        previous_group = group
    return [range(start, end) for start, end in pairwise([*starts, len(batch)])]


def split_evenly(batch: Batch, parts: int) -> list[range]:
    """Exactly `parts` runs, the largest as small as can be. The last ones may be empty."""
    budgets = range(len(batch.token_ids) + 1)
    least = bisect_left(budgets, True, key=lambda budget: len(split_by_budget(batch, budget)) <= parts)
    runs = split_by_budget(batch, least)
    return runs + [range(0)] * (parts - len(runs))
