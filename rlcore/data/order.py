"""Maps each position in a run to a row of the data, so that one number is enough to resume the data order."""

from functools import lru_cache

import numpy as np

from rlcore.seeds import derive_seed


def choose_rows(rows: int, max_samples: int, seed: int | None) -> np.ndarray:
    """Returns the sorted indices of at most `max_samples` rows: a seeded sample, or with no `seed` the first ones."""
    indices = np.arange(rows)
    if not 0 < max_samples < rows:
        return indices
    if seed is None:
        return indices[:max_samples]
    return np.sort(np.random.default_rng(derive_seed(seed, "max_samples")).choice(indices, max_samples, replace=False))


def epoch_size(rows: int, batch_size: int) -> int:
    """Returns the number of rows in an epoch, whose incomplete last batch is dropped."""
    return rows - rows % batch_size


def row_at(position: int, rows: int, batch_size: int, seed: int | None) -> int:
    """Returns the index of the row at `position`, which counts from 0. With no `seed`, rows keep their order."""
    epoch, position_in_epoch = divmod(position, epoch_size(rows, batch_size))
    return int(_epoch_order(epoch, rows, seed)[position_in_epoch])


@lru_cache(maxsize=1)
def _epoch_order(epoch: int, rows: int, seed: int | None) -> np.ndarray:
    if seed is None:
        return np.arange(rows)
    return np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(rows)
