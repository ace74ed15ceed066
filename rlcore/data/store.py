"""Keeps rows in a temporary file, so that the driver's memory does not grow with the data."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable
from itertools import islice
from typing import Generic, TypeVar

from rlcore.errors import UserError

_BLOCK_ROWS = 32
Item = TypeVar("Item")


class RowStore(Generic[Item]):
    """The file has no name, so it goes when the process does, however that ends."""

    def __init__(self, rows: Iterable[Item]) -> None:
        self._ends = array("q", [0])
        self._length = 0
        remaining = iter(rows)
        self._last_read: tuple[int, list[Item]] = (-1, [])
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            with open(self._file.fileno(), "wb", closefd=False) as stream:
                while block := list(islice(remaining, _BLOCK_ROWS)):
                    self._ends.append(self._ends[-1] + stream.write(pickle.dumps(block)))
                    self._length += len(block)
        except OSError as error:
            raise UserError(
                f"Cannot keep the data in {tempfile.gettempdir()}: {error}. Set TMPDIR to a folder with more room."
            ) from error

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Item:
        block, place = divmod(index, _BLOCK_ROWS)
        if block != self._last_read[0]:
            start = self._ends[block]
            end = self._ends[block + 1]
            self._last_read = block, pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return self._last_read[1][place]
