"""Reads and writes tables in verl's layout."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlcore.data import arithmetic
from rlcore.errors import UserError, first_line, suggest
from rlcore.paths import absolute

BUILT_IN = {f"builtin:arithmetic/{split}": split for split in ("train", "test")}


def read_table(name: str) -> pa.Table:
    """`name` is a parquet file's path, or one of `BUILT_IN`."""
    if name in BUILT_IN:
        return pa.Table.from_pylist(arithmetic.make_splits()[BUILT_IN[name]])
    if name.startswith("builtin:"):
        raise UserError(f"There is no {name}. The built-in data is {' and '.join(BUILT_IN)}.")
    path = absolute(name)
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name its parquet files: data.train_files=[a.parquet,b.parquet].")
    if not path.is_file():
        neighbours = map(str, path.parent.glob("*.parquet"))
        raise UserError(
            f"There is no data file at {path}.{suggest(str(path), neighbours)}\n"
            "Correct data.train_files or data.val_files, or make the data with python -m data_prep.gsm8k."
        )
    try:
        with pq.ParquetFile(path) as file:
            return file.read()
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path} cannot be read as parquet: {first_line(error)}\n"
            "Save the data as parquet, with the columns that docs/data.md lists."
        ) from error


def write_splits(folder: str, splits: dict[str, Sequence[dict[str, Any]]]) -> dict[Path, int]:
    """Writes each split as NAME.parquet. Returns the files with their row counts."""
    written = {}
    for split, rows in splits.items():
        path = absolute(folder) / f"{split}.parquet"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.Table.from_pylist(rows), path)
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error}. Choose another folder.") from error
        written[path] = len(rows)
    return written
