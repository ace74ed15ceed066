"""Reads CSV and TSV files. Cells stay text, so `025` keeps its zero, unless their column holds lists or records."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from rlcore.data.errors import DataError, brief
from rlcore.data.formats.cells import parse_cell
from rlcore.data.formats.columns import RECORD_COLUMNS, Columns, name_key, standard_names
from rlcore.data.messages import SAVED_MESSAGES

MAX_CELL_CHARACTERS = 100_000_000
MAX_LINES_ABOVE_HEADER = 100
_SEPARATORS = "\t;,|"  # where a header has several, the first counts, since a column's name may well hold a comma
_ANY_SEPARATOR = re.compile(f"[{_SEPARATORS}]")
_SNIFFED_CHARACTERS = 2000
# A list of strings or a record. `[1, 2]` and `{1, 2}` stay text, since they may be an interval and a set.
# `[1 2]`, as pandas writes a numpy array, is neither, and is refused when it fails to parse.
_SAVED_ANSWERS = re.compile(r"""\s*(?:[\[{]\s*(?:["']|np\.)|\[\s*[-\d.e+]++(?:\s++[-\d.e+]++)++\s*\]\s*\Z)""")


class _Line(NamedTuple):
    """One row of the file. It spans several lines if a quoted cell does."""

    number: int
    text: str
    cells: list[str]


def read_csv(file: str, columns: Columns) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each record after its line number. A column named `a.b` is the field `b` of the record `a`."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    with open(file, encoding="utf-8-sig") as stream:  # line ends inside cells become \n too
        opening = list(islice(stream, MAX_LINES_ABOVE_HEADER + 1))
        start = _header_position(opening, (columns.prompt, *columns.header_names))
        if start is None:
            return
        dialect = _dialect(file, opening[start])
        lines = _split(file, chain(opening[start:], stream), dialect, first_number=start + 1)
        header = next(lines)
        names = _column_names(file, header.cells, columns)
        _refuse_rows_above_header(file, opening[:start], header, dialect)
        for line in lines:
            # Files that were joined end to end repeat their header.
            if not any(map(str.strip, line.cells)) or line.text.strip("\ufeff\n") == header.text.strip("\n"):
                continue
            _require_one_cell_a_column(file, line, names, dialect)
            if dialect.delimiter == "\t" and '"' in line.text:
                _refuse_unclear_quotes(file, line, header, names)
            yield line.number, _record(file, line, names, columns)


def _header_position(opening: list[str], prompt_columns: Iterable[str]) -> int | None:
    """The header is the line that names the prompts' column. If none does, the first line's names are reported."""
    filled = [position for position, text in enumerate(opening) if text.strip(f"{_SEPARATORS} \n")]
    for position in filled:
        names = [name_key(name.strip(' "\n')) for name in _ANY_SEPARATOR.split(opening[position])]
        if any(name_key(column) in names for column in prompt_columns):
            return position
    return next((position for position in filled if not opening[position].startswith("sep=")), None)


def _dialect(file: str, header: str) -> csv.Dialect:
    """Only the header is sniffed, since prompts are full of commas and quotes."""
    dialect = csv.excel_tab() if file.lower().endswith(".tsv") else csv.excel()
    dialect.strict = True
    if _ANY_SEPARATOR.search(header):  # a table of one column has no separator to find
        sniffer = csv.Sniffer()
        sniffer.preferred = list(_SEPARATORS)
        try:
            sniffed = sniffer.sniff(header[:_SNIFFED_CHARACTERS], delimiters=_SEPARATORS)
        except csv.Error as error:
            raise DataError(f"{file} has no header of column names. It starts with {brief(header)}.") from error
        dialect.delimiter = sniffed.delimiter
        dialect.skipinitialspace = sniffed.skipinitialspace
    return dialect


def _split(file: str, texts: Iterable[str], dialect: csv.Dialect, first_number: int) -> Iterator[_Line]:
    consumed: list[str] = []

    def remembered() -> Iterator[str]:
        for text in texts:
            consumed.append(text)
            yield text

    number = first_number
    try:
        for cells in csv.reader(remembered(), dialect):
            yield _Line(number, "".join(consumed), cells)
            number += len(consumed)
            consumed.clear()
    except csv.Error as error:
        raise DataError(
            f"{file}, line {number} is not CSV: {error}. The line is {brief(consumed[0])}.\n"
            "A cell that starts with a double quote must be enclosed in double quotes, with its own written twice."
        ) from error


def _column_names(file: str, cells: list[str], columns: Columns) -> tuple[str, ...]:
    names = []
    for cell in cells:
        column, dot, field = cell.strip().partition(".")
        if dot and name_key(column) in RECORD_COLUMNS:
            column = name_key(column)
            if column == "reward_model":
                (field,) = standard_names(file, (field,), Columns(prompt="style"))
        names.append(column + dot + field)
    return standard_names(file, tuple(names), columns)


def _refuse_rows_above_header(file: str, texts: list[str], header: _Line, dialect: csv.Dialect) -> None:
    """Titles, comments and Excel's `sep=;` are passed over. A line that fills every column may be data."""
    width = sum(1 for cell in header.cells if cell.strip())
    for number, text in enumerate(texts, 1):
        filled = [cell for cell in next(csv.reader([text], dialect, strict=False), []) if cell.strip()]
        is_prose = text.startswith("#") or all(cell.startswith(" ") for cell in filled[1:])
        if len(filled) >= width and not is_prose:
            raise DataError(
                f"{file}, line {number} looks like a row, but stands above the header, which is line {header.number}.\n"
                "Move it below the header, or remove it."
            )


def _require_one_cell_a_column(file: str, line: _Line, names: tuple[str, ...], dialect: csv.Dialect) -> None:
    advice = f"A cell with {dialect.delimiter!r} in it needs double quotes."
    if len(line.cells) != len(names):
        raise DataError(
            f"{file}, line {line.number} has {len(line.cells)} cells, and the header has {len(names)}: "
            f"{brief(list(names))}.\nGive the row a cell for each column. {advice}"
        )
    for position, name in enumerate(names):
        # Columns with no name before the first named one are the row numbers that pandas writes.
        if not name and line.cells[position].strip() and any(names[:position]):
            raise DataError(
                f"{file}, line {line.number} has {brief(line.cells[position])} in column {position + 1}, "
                f"which has no name.\nName the column or remove it. {advice}"
            )


def _refuse_unclear_quotes(file: str, line: _Line, header: _Line, names: tuple[str, ...]) -> None:
    """Some programs quote a TSV file's cells and others never do, so a quote may be part of the text."""
    if '"' in header.text:
        return
    unquoted_rows = [text.split("\t") for text in line.text.split("\n") if text.strip()]
    are_whole_rows = all(len(cells) == len(names) and cells[0] for cells in unquoted_rows)
    if not are_whole_rows:
        return
    for name, cell, written in zip(names, line.cells, unquoted_rows[0], strict=True):
        swallows_rows = "\n" in cell and len(unquoted_rows) > 1
        needs_no_quotes = written == f'"{cell}"' and cell.strip() and "," not in cell  # Excel quotes for a comma too
        if swallows_rows or needs_no_quotes:
            outcome = "take the next rows into this cell" if swallows_rows else "drop the quotes"
            raise DataError(
                f"{file}, line {line.number}, column {brief(name)}: the cell {brief(written)} starts with a double "
                f"quote, and reading it as a quoted cell would {outcome}.\nEnclose the cell in double quotes with "
                "its own written twice, or save the table as JSONL. If the file quotes its cells, quote its header too."
            )


def _record(file: str, line: _Line, names: tuple[str, ...], columns: Columns) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, cell in zip(names, line.cells, strict=True):
        value: Any = cell or None
        if _holds_structure(name, cell, columns):
            value = parse_cell(cell, f"{file}, line {line.number}, column {brief(name)}")
        column, _, field = name.partition(".")
        if field and column in RECORD_COLUMNS and column not in names:
            record.setdefault(column, {})[field] = value
        elif name:
            record[name] = value
    return record


def _holds_structure(name: str, cell: str, columns: Columns) -> bool:
    if name in RECORD_COLUMNS and cell.lstrip().startswith("{"):
        return True
    holds_answers = name == columns.answer or name.endswith("ground_truth")
    return bool(SAVED_MESSAGES.match(cell) or (holds_answers and _SAVED_ANSWERS.match(cell)))
