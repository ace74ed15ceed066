"""Reads a table's records as plain Python values, a few at a time, whatever its format."""

import ast
import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from rlcore.data import arithmetic
from rlcore.errors import UserError, first_line

BUILT_IN = {f"builtin:arithmetic/{split}": split for split in ("train", "test")}
MAX_JSON_BYTES = 256 * 2**20  # one JSON document is read whole
MAX_CELL_CHARACTERS = 100_000_000
SAVED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
# A list of strings or a record. `[1, 2]` and `{1, 2}` stay text, since they may be an interval and a set.
_SAVED_ANSWERS = re.compile(r"""\s*[\[{]\s*["']""")

Numbered = Iterator[tuple[int | None, Any]]  # each record, after its line if it has one


class Place(NamedTuple):
    file: str
    row: int
    line: int | None

    def __str__(self) -> str:
        return f"{self.file}, row {self.row} (counting from 0{f'; line {self.line}' if self.line else ''})"


def read_records(file: str) -> Iterator[tuple[Place, dict[str, Any]]]:
    """`file` is a path, or one of `BUILT_IN`. Rows with nothing in them are passed over."""
    reader = _built_in if file in BUILT_IN else READERS.get(Path(file).suffix.lower(), _parquet)
    try:
        for row, (line, record) in enumerate(reader(file)):
            place = Place(file, row, line)
            if not isinstance(record, dict):
                raise UserError(f"{place} must be a record of named fields, and is {str(record)[:80]}.")
            if any(record.values()) or any(value is not None for value in record.values()):
                yield place, record
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (OSError, RecursionError) as error:
        raise UserError(f"Cannot read {file}: {first_line(error)}") from error


def _built_in(name: str) -> Numbered:
    return ((None, record) for record in arithmetic.make_splits()[BUILT_IN[name]])


def _parquet(file: str) -> Numbered:
    try:
        with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
            _require_distinct(file, table.schema_arrow.names)
            maps = "lossy" if "map<" in str(table.schema_arrow.types) else None  # asking makes it ten times slower
            for batch in table.iter_batches(256):
                yield from zip(repeat(None), batch.to_pylist(maps_as_pydicts=maps))
    except (pa.ArrowException, ValueError) as error:
        raise UserError(
            f"{file} cannot be read as parquet: {first_line(error)}\n"
            f"A data file's name must end in its format: {', '.join(READERS)}."
        ) from error


def _json_lines(file: str) -> Numbered:
    with open(file, encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if not line.isspace():
                try:
                    yield number, json.loads(line)
                except ValueError as error:
                    raise UserError(
                        f"{file}, line {number} is not JSON ({getattr(error, 'msg', error)}). "
                        "Each line must hold one whole record, in UTF-8. One list of them needs the ending .json."
                    ) from error


def _json(file: str) -> Numbered:
    """A list of records, or one. The `datasets` library also saves a record a line under this ending."""
    with open(file, encoding="utf-8-sig") as stream:
        first = next((line.strip() for line in iter(lambda: stream.readline(MAX_JSON_BYTES), "") if line.strip()), "{}")
    if first.startswith("{") and first.endswith("}"):
        yield from _json_lines(file)
        return
    if Path(file).stat().st_size > MAX_JSON_BYTES:
        raise UserError(
            f"{file} is over {MAX_JSON_BYTES >> 20} MiB, the limit for one JSON document. Save it as JSONL."
        )
    text = Path(file).read_text(encoding="utf-8-sig")
    try:
        document = json.loads(text)
    except ValueError as error:
        raise UserError(f"{file} is not JSON: {error}.") from error
    yield from ((None, record) for record in (document if isinstance(document, list) else [document]))


def _csv(file: str) -> Numbered:
    """Cells stay text, so `025` keeps its zero. A column named `a.b` is the field `b` of the record `a`."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    with open(file, encoding="utf-8-sig") as stream:  # line ends inside cells become \n too
        opening = [stream.readline()]
        while opening[-1] and not opening[-1].strip(",;| \t\n"):
            opening.append(stream.readline())
        separator = max(",;\t|", key=opening[-1].count)
        spaced = f"{separator} " in opening[-1]
        rows = csv.reader(chain(opening, stream), delimiter=separator, skipinitialspace=spaced, strict=True)
        names: list[str] = []
        line = 1
        try:
            for cells in rows:
                if not any(map(str.strip, cells)):
                    pass
                elif not names:
                    _require_distinct(file, names := [cell.strip() for cell in cells])
                elif len(cells) != len(names):
                    raise UserError(
                        f"{file}, line {line} has {len(cells)} cells, and the header has {len(names)}: "
                        f"{', '.join(names)[:200]}.\nThe header must come first, and a cell with {separator!r} in it "
                        "needs double quotes."
                    )
                else:
                    yield line, _record(names, cells)
                line = rows.line_num + 1
        except csv.Error as error:
            raise UserError(f"{file}, line {line} is not CSV: {error}. Check its double quotes.") from error


def _record(names: list[str], cells: list[str]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, cell in zip(names, cells, strict=True):
        column, _, field = name.partition(".")
        holds_record = column in ("reward_model", "extra_info")
        is_structure = (
            SAVED_MESSAGES.match(cell)
            or (holds_record and not field and cell.lstrip().startswith("{"))
            or (name.endswith("ground_truth") and _SAVED_ANSWERS.match(cell))
        )
        value = _structure(cell) if is_structure else cell or None
        if holds_record and field and column not in names:
            record.setdefault(column, {})[field] = value
        elif name:
            record[name] = value
    return record


def _structure(cell: str) -> Any:
    """From JSON, or from Python's notation, which pandas writes. Text that is neither is refused further on."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return read(cell.strip())
    return cell


def _require_distinct(file: str, names: list[str]) -> None:
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise UserError(f"{file} has two columns named {twice!r}. Rename one.")


READERS: dict[str, Callable[[str], Numbered]] = {
    ".parquet": _parquet,
    ".jsonl": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
}
