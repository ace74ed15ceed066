"""Matches a file's column names to the ones that a command looks for, so that `Ground Truth` is `ground_truth`."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rlcore.data.errors import DataError, Place, brief
from rlcore.errors import suggest

RECORD_COLUMNS = ("reward_model", "extra_info")
_LAYOUT_COLUMNS = ("data_source", "ground_truth", *RECORD_COLUMNS)


@dataclass(frozen=True)
class Columns:
    """The columns that the caller of a reader looks for, besides those of verl's layout."""

    prompt: str  # in a CSV file, the header is the line that has this name
    answer: str = "ground_truth"  # in a CSV file, its cells may hold lists
    others: tuple[str, ...] = ()
    header_names: tuple[str, ...] = ()  # further names that mark the header


def name_key(name: str) -> str:
    """Returns what is left of a name without its letter case and its way of separating words."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@lru_cache(maxsize=256)
def standard_names(file: str, names: tuple[str, ...], columns: Columns) -> tuple[str, ...]:
    """Respells the names that stand for a wanted column. A name that is spelled as wanted takes precedence."""
    require_distinct(file, names)
    wanted = (*_LAYOUT_COLUMNS, *columns.others, columns.answer, columns.prompt)
    missing = {name_key(name): name for name in wanted if name not in names}
    respelled = tuple(name if name in wanted else missing.get(name_key(name), name) for name in names)
    require_distinct(file, respelled)
    return respelled


def require_distinct(file: str, names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise DataError(f"{file} has two columns named {brief(name)}. Rename one.")


def missing_column(place: Place, names: Iterable[str], column: str, remedy: str) -> DataError:
    """Builds the error for a row that lacks a column. It lists the columns that the row has."""
    shown = [repr(name)[1:-1] for name in names]
    origin = ", from its header," if place.file.lower().endswith((".csv", ".tsv")) else ""
    return DataError(
        f"{place} has no column {column!r}.{suggest(column, shown)} "
        f"Its columns{origin} are: {', '.join(shown)[:300]}.\n{remedy}"
    )


def is_empty(value: Any) -> bool:
    """Says whether a value stands for nothing. Parquet and CSV have many ways to fill in a column that a row lacks."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null", "None", "nan", "NaN")
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    if isinstance(value, list | tuple):
        return all(map(is_empty, value))
    return value is None or value == b"" or (not hasattr(value, "__len__") and value != value)  # a tensor has one
