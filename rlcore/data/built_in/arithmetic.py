"""A small verifiable task: sums and differences of whole numbers."""

import random
from itertools import combinations_with_replacement
from typing import Any

from rlcore.data.records import make_row
from rlcore.errors import UserError

DATA_SOURCE = "arithmetic"
LARGEST_ALLOWED = 999


def make_splits(largest: int = 49, test_size: int = 128, seed: int = 0) -> dict[str, Any]:
    """Generates the train and test rows: a sum and a non-negative difference for each pair of numbers.

    A pair's sum is asked in one order only, so no test question appears in training with its operands swapped.
    """
    if not 1 <= largest <= LARGEST_ALLOWED:
        raise UserError(f"The largest number must be from 1 to {LARGEST_ALLOWED}, not {largest}.")
    rng = random.Random(seed)
    problems = []
    for small, large in combinations_with_replacement(range(largest + 1), 2):
        first, second = rng.sample([small, large], 2)
        problems += [(f"{first} + {second}", small + large), (f"{large} - {small}", large - small)]
    if not 0 < test_size < len(problems):
        raise UserError(
            f"Numbers up to {largest} give {len(problems)} questions, so the test size must be "
            f"from 1 to {len(problems) - 1}, not {test_size}."
        )
    rng.shuffle(problems)
    return {
        split: [
            make_row(DATA_SOURCE, f"Calculate {question}. Answer briefly.", str(answer), split=split, index=index)
            for index, (question, answer) in enumerate(chosen)
        ]
        for split, chosen in (("train", problems[test_size:]), ("test", problems[:test_size]))
    }
