"""Finds the data files that a setting names, and writes new ones."""

import glob
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlcore.data.errors import DataError
from rlcore.data.formats.readers import BUILT_IN, READERS
from rlcore.errors import first_line, suggest
from rlcore.paths import absolute, flush_to_disk


def find_files(names: Iterable[str]) -> list[str]:
    """Expands files, folders, globs and `BUILT_IN` names to a list of files. Folders and globs are sorted."""
    return [file for name in names for file in _expand(name)]


def data_files_among(paths: Iterable[Path]) -> list[Path]:
    """Returns the data files among `paths`, sorted, without the hidden files that editors and Spark leave."""
    return sorted(p for p in paths if p.suffix.lower() in READERS and p.name[0] not in "._" and p.is_file())


def _expand(name: str) -> list[str]:
    if name in BUILT_IN:
        return [name]
    if name.startswith("builtin:"):
        raise DataError(f"There is no {name}. The built-in data is {', '.join(BUILT_IN)}.")
    if "://" in name:
        raise DataError(f"{name} is not on this machine. Copy it here, and give its path.")
    path = absolute(name)
    if path.is_file():
        return [str(path)]
    if path.is_dir():
        found = data_files_among(path.glob("*"))
        message = f"The folder {path} has no {', '.join(READERS)} file."
    elif any(character in name for character in "*?["):
        matches = glob.iglob(str(Path(name).expanduser()), recursive=True)
        found = data_files_among(map(absolute, matches))
        message = f"No data file matches {path}."
    else:
        neighbours = map(str, data_files_among(path.parent.glob("*")))
        found = []
        message = f"There is no data file at {path}.{suggest(str(path), neighbours)}"
    if not found:
        raise DataError(message)
    return [str(file) for file in found]


def write_splits(folder: str, splits: Mapping[str, Sequence[dict[str, Any]]]) -> dict[Path, int]:
    """Writes each split as NAME.parquet. Returns the row counts."""
    tables = {absolute(folder) / f"{split}.parquet": as_table(rows) for split, rows in splits.items()}
    write_tables(tables)
    return {path: len(table) for path, table in tables.items()}


def as_table(rows: Sequence[dict[str, Any]]) -> pa.Table:
    try:
        return pa.Table.from_pylist(rows)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise _does_not_fit(error) from error


def write_tables(tables: Mapping[Path, pa.Table]) -> None:
    """Writes parquet files. No file is replaced until all of the new ones are complete and flushed to disk."""
    drafts = {path: path.with_name(f".{path.name}.partial") for path in tables}
    try:
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(tables[path], draft)
            flush_to_disk(draft)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise DataError(f"Cannot write to {path.parent}: {error}. Choose another folder.") from error
    except pa.ArrowException as error:
        raise _does_not_fit(error) from error
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def _does_not_fit(error: Exception) -> DataError:
    return DataError(f"The rows do not fit parquet, where a column has one type: {first_line(error)}")
