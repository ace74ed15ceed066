"""Content hashes of the data, by which a resumed run notices that it has changed."""

import hashlib
import json
from collections import defaultdict

import numpy as np

from rlcore.data.rows import Row
from rlcore.settings.schema.data import DataSettings


def _as_text(value: object) -> str:
    """A table from Python may hold sets, whose order differs from one process to the next."""
    return str(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value)


_CANONICAL = json.JSONEncoder(sort_keys=True, default=_as_text, skipkeys=True)


class Digests:
    """Takes the rows one by one, in the order of the files."""

    def __init__(self, settings: DataSettings) -> None:
        self._main = hashlib.sha256()
        self._by_column: defaultdict[str, hashlib._Hash] = defaultdict(hashlib.sha256)
        self._main_columns = {"prompt", "reward_model", "ground_truth", "extra_info"}
        self._main_columns |= {settings.prompt_key, settings.reward_fn_key}
        self._rows = 0

    def add(self, row: Row) -> None:
        self._main.update(_CANONICAL.encode([row.prompt, row.ground_truth, row.extra_info]).encode())
        for name in row.columns.keys() - self._main_columns:
            digest = self._by_column[name]
            value = row.columns[name]
            if value is not None:  # parquet has a null where JSON leaves the field out
                digest.update(f"{self._rows}:{_CANONICAL.encode(value)}\n".encode())
        self._rows += 1

    def of_prompts(self, kept_rows: np.ndarray) -> str:
        """Hashes the prompts, ground truths and extra_info, and which rows are used.

        Checkpoints store it, so it must stay as it is. It leaves out the data source, which may be a file's name.
        """
        digest = self._main.copy()
        digest.update(kept_rows.astype("<i8").tobytes())
        return digest.hexdigest()

    def of_other_columns(self) -> dict[str, str]:
        """Returns a hash for each further column, which a reward may take as an argument."""
        return {name: self._by_column[name].hexdigest() for name in sorted(self._by_column)}
