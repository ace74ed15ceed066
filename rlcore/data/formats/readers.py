"""Reads a table's records as plain Python values, a few at a time, whatever its format."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlcore.data.built_in import arithmetic, products, shapes
from rlcore.data.errors import DataError, Place, brief
from rlcore.data.formats import hub, latex
from rlcore.data.formats.columns import Columns, require_distinct, standard_names
from rlcore.data.formats.csv_files import read_csv
from rlcore.data.formats.nesting import MAX_DEPTH, too_deep, type_is_too_deep, value_is_too_deep
from rlcore.data.formats.objects import records_of
from rlcore.errors import first_line
from rlcore.user_code.provided import is_provided, provided

_GENERATORS: dict[str, Callable[[], dict[str, Any]]] = {
    "arithmetic": arithmetic.make_splits,
    "products": products.make_splits,
    "shapes": shapes.make_splits,
}
BUILT_IN = {f"builtin:{name}/{split}": (name, split) for name in _GENERATORS for split in ("train", "test")}
MAX_JSON_BYTES = 256 * 2**20  # one JSON document is read whole
_BATCH_ROWS = 256
_BATCH_BYTES = 2 * 2**20

Numbered = Iterator[tuple[int | None, Any]]  # each record, after its line if it has one


def read_records(file: str, columns: Columns) -> Iterator[tuple[Place, dict[str, Any]]]:
    """`file` is a result of `find_files`. Rows with nothing in them are passed over."""
    reader = _reader_of(file)
    own_names: tuple[str, ...] = ()
    names = own_names
    try:
        for row, (line, record) in enumerate(reader(file, columns)):
            place = Place(file, row, line)
            if not isinstance(record, dict):
                raise DataError(f"{place} must be a record of named fields, and is {brief(record)}.")
            if tuple(record) != own_names:
                own_names = tuple(record)
                names = standard_names(file, own_names, columns)
            if names != own_names:
                record = dict(zip(names, record.values(), strict=True))
            if any(record.values()) or any(value is not None for value in record.values()):
                yield place, record
    except UnicodeDecodeError as error:
        raise DataError(f"{file} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise DataError(f"Cannot read {file}: {first_line(error)}") from error


def default_source(file: str) -> str:
    """The data source of the rows that name none: a file's name, or a hub data set's."""
    if file.startswith(hub.SCHEME):
        return file.removeprefix(hub.SCHEME).partition(":")[0]
    return Path(file).stem


def _reader_of(file: str) -> Callable[[str, Columns], Numbered]:
    if file in BUILT_IN:
        return _built_in
    if is_provided(file) or file.startswith(hub.SCHEME) or hub.is_saved_dataset(Path(file)):
        return _in_memory
    return READERS.get(Path(file).suffix.lower(), _parquet)


def _in_memory(location: str, _: Columns) -> Numbered:
    data = provided(location) if is_provided(location) else hub.open_dataset(location)
    return ((None, record) for record in records_of(data, location))


def _built_in(name: str, _: Columns) -> Numbered:
    generator, split = BUILT_IN[name]
    return ((None, record) for record in _GENERATORS[generator]()[split])


def _parquet(file: str, _: Columns) -> Numbered:
    try:
        with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
            require_distinct(file, table.schema_arrow.names)
            for column in table.schema_arrow:
                if type_is_too_deep(column.type):
                    raise too_deep(f"{file}, column {brief(column.name)}")
            # Asking for dicts makes it ten times slower. `strict` refuses a map that has a key twice.
            maps = "strict" if "map<" in str(table.schema_arrow.types) else None
            at_once = _rows_at_once(table.metadata)
            # Each of Arrow's threads would keep the memory of the pages that it has decoded.
            for batch in table.iter_batches(at_once, use_threads=at_once == _BATCH_ROWS):
                yield from zip(repeat(None), batch.to_pylist(maps_as_pydicts=maps))
        pa.default_memory_pool().release_unused()
    except (pa.ArrowException, ValueError, KeyError) as error:
        raise DataError(
            f"{file} cannot be read as parquet: {first_line(error)}\n"
            f"A data file's name must end in its format: {', '.join(READERS)}."
        ) from error


def _rows_at_once(metadata: Any) -> int:
    """Fewer where the rows are large, as with embedded images."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    return min(max(_BATCH_BYTES // max(row_bytes, 1), 1), _BATCH_ROWS)


def _json_lines(file: str, _: Columns) -> Numbered:
    with open(file, encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            where = f"{file}, line {number}"
            try:
                record = _parse_json(line, where)
            except ValueError as error:
                raise DataError(
                    f"{where} is not JSON ({getattr(error, 'msg', error)}). "
                    "Each line must hold one whole record, in UTF-8. One list of them needs the ending .json."
                ) from error
            if line.count("[") + line.count("{") > MAX_DEPTH:
                _limit_depth(record, where)
            yield number, record


def _json(file: str, columns: Columns) -> Numbered:
    """A list of records, or one. The `datasets` library also saves a record a line under this ending."""
    with open(file, encoding="utf-8-sig") as stream:
        first = next((line.strip() for line in iter(lambda: stream.readline(MAX_JSON_BYTES), "") if line.strip()), "{}")
    if first.startswith("{") and first.endswith("}"):
        yield from _json_lines(file, columns)
        return
    if Path(file).stat().st_size > MAX_JSON_BYTES:
        raise DataError(
            f"{file} is over {MAX_JSON_BYTES >> 20} MiB, the limit for one JSON document. Save it as JSONL."
        )
    text = Path(file).read_text(encoding="utf-8-sig")
    try:
        document = _parse_json(text, file)
    except ValueError as error:
        raise DataError(f"{file} is not JSON: {error}.") from error
    for row, record in enumerate(document if isinstance(document, list) else [document]):
        _limit_depth(record, str(Place(file, row, None)))
        yield None, record


class _RepeatedField(Exception):
    """A JSON record has this field twice. The decoder alone would keep the last value."""


def _record_of(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(fields)
    if len(record) < len(fields):
        ((name, _),) = Counter(name for name, _ in fields).most_common(1)
        raise _RepeatedField(name)
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_record_of)


def _parse_json(text: str, where: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise too_deep(where) from None
    except _RepeatedField as error:
        raise DataError(f"{where} has a record with two fields named {brief(error.args[0])}. Remove one.") from None
    if command := latex.misread_in_json(text):
        raise DataError(f"{where}: the backslash of {command} would be read as an escape. {latex.ADVICE}")
    return value


def _limit_depth(record: Any, where: str) -> None:
    columns = record if isinstance(record, dict) else {"": record}
    for name, value in columns.items():
        if value_is_too_deep(value):
            raise too_deep(f"{where}, column {brief(name)}")


READERS: dict[str, Callable[[str, Columns], Numbered]] = {
    ".parquet": _parquet,
    ".jsonl": _json_lines,
    ".json": _json,
    ".csv": read_csv,
    ".tsv": read_csv,
}
