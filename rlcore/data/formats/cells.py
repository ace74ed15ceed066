"""Reads a list or a record from a CSV cell. Python's parser takes JSON too, so it reads whatever pandas writes."""

import ast
import math
import re
import warnings
from typing import Any

from rlcore.data.errors import DataError, brief
from rlcore.data.formats import latex
from rlcore.data.formats.nesting import MAX_DEPTH, too_deep, value_is_too_deep

# The closing quote is optional so that a string left open is scanned once, and not again from each quote in it.
_STRING = r""""[^"\\]*+(?:\\.[^"\\]*+)*+"?|'[^'\\]*+(?:\\.[^'\\]*+)*+'?"""
# A string or a closing bracket, and the gap after it if another item follows with no comma, as numpy prints arrays.
_ITEM_END = re.compile(rf"""(?P<end>{_STRING}|[\]}}])(?P<gap>\s*(?=["'\[{{]))?""", re.DOTALL)
_ESCAPED_SLASH = re.compile(r"(\\\\)|\\(/)")
_NUMPY_CONSTRUCTOR = re.compile(r"array|np\.(?:str_|u?int\d+|float\d+)")
_WORDS = {"true": True, "false": False, "null": None, "NaN": math.nan, "nan": math.nan, "Infinity": math.inf}


def parse_cell(cell: str, where: str) -> Any:
    """Returns the cell's value, or refuses it. `where` names the cell."""
    if command := latex.misread_in_cell(cell):
        raise DataError(f"{where}: the backslash of {command} would be read as an escape. {latex.ADVICE}")
    source = _ITEM_END.sub(_as_python, cell.strip())
    try:
        with warnings.catch_warnings(action="ignore"):  # about `\sqrt`, which keeps its backslash
            value = _value_of(ast.parse(source, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError) as error:
        if "too many nested" in str(error):
            raise too_deep(where) from None
        raise DataError(
            f"{where}: {brief(cell)} starts as a list or a record, but is neither JSON nor Python's notation.\n"
            "Write the cell as JSON, or save the table as parquet or JSONL."
        ) from None
    if cell.count("[") + cell.count("{") + cell.count("(") > MAX_DEPTH and value_is_too_deep(value):
        raise too_deep(where)
    return value


def _as_python(match: re.Match[str]) -> str:
    """Puts in numpy's missing comma, without which Python would join two strings, and undoes JSON's `\\/`."""
    text = match["end"]
    if "\\/" in text:
        text = _ESCAPED_SLASH.sub(r"\1\2", text)
    if match["gap"] == "":  # as in 'it''s'
        return f"{text}?"  # a syntax error, where Python would drop the quotes
    return text if match["gap"] is None else f"{text},"


def _value_of(node: ast.expr | None) -> Any:
    """Takes plain values alone. Nothing is run."""
    if isinstance(node, ast.Constant):
        value = node.value
        if isinstance(value, str) and not value.isascii():  # JSON writes an emoji as two halves, which this joins
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        if value is None or isinstance(value, (str, int, float)):
            return value
    elif isinstance(node, ast.Dict):
        record = dict(zip(map(_value_of, node.keys), map(_value_of, node.values), strict=True))
        if len(record) == len(node.keys) and len(set(map(type, record))) <= 1:
            return record
    elif isinstance(node, ast.List | ast.Tuple):
        return [_value_of(item) for item in node.elts]
    elif isinstance(node, ast.Name) and node.id in _WORDS:
        return _WORDS[node.id]
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_value_of(node.operand)
    elif isinstance(node, ast.Call) and _NUMPY_CONSTRUCTOR.fullmatch(ast.unparse(node.func)) and len(node.args) == 1:
        return _value_of(node.args[0])
    raise ValueError("not a plain value")
