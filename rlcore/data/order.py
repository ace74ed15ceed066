"""Which row stands at each position of a run. A place in the data is thus one number."""

from functools import lru_cache

import numpy as np

from rlcore.seeds import derive_seed


def epoch_size(rows: int, batch_size: int) -> int:
    """An epoch's short last batch is dropped."""
    return rows - rows % batch_size


def row_at(position: int, rows: int, batch_size: int, seed: int | None) -> int:
    """`position` counts from 0. With no `seed` the order is the files'."""
    epoch, place = divmod(position, epoch_size(rows, batch_size))
    return int(_epoch_order(epoch, rows, seed)[place])


@lru_cache(maxsize=1)
def _epoch_order(epoch: int, rows: int, seed: int | None) -> np.ndarray:
    if seed is None:
        return np.arange(rows)
    return np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(rows)
