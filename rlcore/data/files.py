"""Finds the data files that a setting names, and writes new ones."""

import glob
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlcore.data.errors import DataError
from rlcore.data.formats import hub
from rlcore.data.formats.readers import BUILT_IN, READERS
from rlcore.errors import first_line, suggest
from rlcore.paths import absolute, flush_to_disk
from rlcore.user_code.provided import is_provided

_BLOCK_ROWS = 1024


def find_files(names: Iterable[str], held_out: bool = False) -> list[str]:
    """Expands files, folders, globs and the names of data sets to a list of files. Folders and globs are sorted.

    `held_out` picks the split of a hub data set whose name has none.
    """
    return [file for name in names for file in _expand(name, held_out)]


def data_files_among(paths: Iterable[Path]) -> list[Path]:
    """Returns the data files among `paths`, sorted, without the hidden files that editors and Spark leave."""
    return sorted(p for p in paths if p.suffix.lower() in READERS and p.name[0] not in "._" and p.is_file())


def _expand(name: str, held_out: bool) -> list[str]:
    if name in BUILT_IN or is_provided(name):
        return [name]
    if hub.is_hub_name(name) and Path(name).suffix.lower() not in READERS:
        return [hub.locate_on_hub(name, held_out)]
    if name.startswith("builtin:"):
        raise DataError(f"There is no {name}. The built-in data is {', '.join(BUILT_IN)}.")
    if "://" in name:
        raise DataError(f"{name} is not on this machine. Copy it here, and give its path.")
    path = absolute(name)
    if path.is_file() or hub.is_saved_dataset(path):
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
    with _replacing(list(tables)) as drafts:
        for table, draft in zip(tables.values(), drafts, strict=True):
            pq.write_table(table, draft)


def parquet_schema(rows: Iterable[dict[str, Any]]) -> pa.Schema:
    """Finds the types that hold all of `rows`, which it reads a few at a time. Raises if parquet cannot store them."""
    schema = pa.schema([])
    try:
        for block in _blocks(rows):
            schema = pa.unify_schemas([schema, pa.schema(pa.array(block).type)], promote_options="permissive")
        pq.write_table(schema.empty_table(), pa.BufferOutputStream())
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise DataError(f"{_does_not_fit(error)}\nWrite them to a .jsonl file.") from error
    return schema


def write_parquet_stream(path: Path, rows: Iterable[dict[str, Any]], schema: pa.Schema) -> None:
    """Writes a parquet file a few rows at a time. An earlier file is replaced only once this one is complete."""
    with _replacing([path]) as (draft,), pq.ParquetWriter(draft, schema) as writer:
        for block in _blocks(rows):
            writer.write_table(pa.Table.from_pylist(block, schema))


def _blocks(rows: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    remaining = iter(rows)
    while block := list(islice(remaining, _BLOCK_ROWS)):
        yield block


@contextmanager
def _replacing(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yields a draft for each path to write, and then puts them all in place."""
    drafts = [path.with_name(f".{path.name}.partial") for path in paths]
    try:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield drafts
        for draft in drafts:
            flush_to_disk(draft)
        for path, draft in zip(paths, drafts, strict=True):
            draft.replace(path)
    except OSError as error:
        raise DataError(f"Cannot write to {path.parent}: {error}. Choose another folder.") from error
    except pa.ArrowException as error:
        raise _does_not_fit(error) from error
    finally:
        for draft in drafts:
            with suppress(OSError):
                draft.unlink()


def _does_not_fit(error: Exception) -> DataError:
    return DataError(f"The rows do not fit parquet, where a column has one type: {first_line(error)}")
