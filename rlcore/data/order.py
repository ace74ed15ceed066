"""Which rows a step trains on. It is a function of the step, so there is no place in the data to keep."""

from functools import lru_cache

import numpy as np

from rlcore.seeds import derive_seed


def rows_of_step(step: int, rows: int, batch_size: int, seed: int | None) -> list[int]:
    """`step` counts from 1. With no `seed` the order is the files'. An epoch's short last batch is dropped."""
    epoch, batch = divmod(step - 1, rows // batch_size)
    return list(map(int, _epoch_order(epoch, rows, seed)[batch * batch_size : (batch + 1) * batch_size]))


@lru_cache(maxsize=1)
def _epoch_order(epoch: int, rows: int, seed: int | None) -> np.ndarray:
    if seed is None:
        return np.arange(rows)
    return np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(rows)
