"""Keeps rows in a temporary file, so that the driver's memory does not grow with the data."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable
from itertools import islice
from typing import Any

from rlcore.data.errors import Place
from rlcore.data.rows import Row
from rlcore.errors import UserError

_BLOCK_ROWS = 32


class RowStore:
    """The file has no name, so it goes when the process does, however that ends."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._ends = array("q", [0])
        self._length = 0
        remaining = iter(rows)
        self._last_read: tuple[int, list[Any]] = (-1, [])
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            with open(self._file.fileno(), "wb", closefd=False) as stream:
                # Plain tuples pickle several times as fast as named ones.
                while block := [row.place + row[1:] for row in islice(remaining, _BLOCK_ROWS)]:
                    self._ends.append(self._ends[-1] + stream.write(pickle.dumps(block)))
                    self._length += len(block)
        except OSError as error:
            raise UserError(
                f"Cannot keep the data in {tempfile.gettempdir()}: {error}. Set TMPDIR to a folder with more room."
            ) from error

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Row:
        block, place = divmod(index, _BLOCK_ROWS)
        if block != self._last_read[0]:
            start = self._ends[block]
            end = self._ends[block + 1]
            self._last_read = block, pickle.loads(os.pread(self._file.fileno(), end - start, start))
        fields = self._last_read[1][place]
        return Row(Place(*fields[:3]), *fields[3:])
