"""Writes a command's files without replacing any that were made from other data.

Each file records in its parquet metadata which inputs it was made from, so running a command again needs no flag.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from rlcore.data.files import as_table, write_tables
from rlcore.data.formats.readers import BUILT_IN
from rlcore.errors import UserError

_ORIGIN_KEY = b"rlcore.origin"


class Split(NamedTuple):
    rows: list[dict[str, Any]]
    inputs: Sequence[str]  # the files that the rows were made from


def write_outputs(outputs: Mapping[Path, Split], overwrite: bool) -> None:
    """Writes all of the files or none of them."""
    tables = {}
    for path, split in outputs.items():
        table = as_table(split.rows)
        inputs = sorted(map(_input_id, split.inputs))
        if path.exists() and not overwrite and not _is_earlier_output(path, table, inputs):
            raise UserError(
                f"{path} exists already, and was not made from this input, or has been changed since.\n"
                "Choose another --local_save_dir, or give --overwrite to replace it."
            )
        origin = json.dumps({"inputs": inputs, "rows": len(table)})
        tables[path] = table.replace_schema_metadata({_ORIGIN_KEY: origin})
    write_tables(tables)


def _input_id(file: str) -> str:
    """Hashes the file's path, since data gets shared and a path may be private."""
    name = file if file in BUILT_IN else os.path.realpath(file)
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def _is_earlier_output(path: Path, table: pa.Table, inputs: list[str]) -> bool:
    """Says whether the file was made from these inputs, or from some of them, or holds the same rows anyway."""
    try:
        with pq.ParquetFile(path) as existing:
            rows = existing.metadata.num_rows
            origin = json.loads((existing.schema_arrow.metadata or {}).get(_ORIGIN_KEY, "{}"))
            # pyarrow carries the metadata along when a user filters the file, so the row count is compared too.
            if origin.get("rows") == rows and set(origin["inputs"]) <= set(inputs):
                return True
            return bool(rows == len(table) and existing.read().equals(table))
    except (pa.ArrowException, OSError, ValueError):
        return False
