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


class TemporaryFile:
    """It has no name, so it goes when the process does, however that ends."""

    def __init__(self) -> None:
        self._length = 0
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise _no_room(error) from error
        weakref.finalize(self, self._file.close)

    def append(self, content: bytes) -> int:
        """Returns the offset at which `content` starts."""
        start = self._length
        try:
            while self._length < start + len(content):
                self._length += self._file.write(memoryview(content)[self._length - start :])
        except OSError as error:
            raise _no_room(error) from error
        return start

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset)


def _no_room(error: OSError) -> UserError:
    return UserError(
        f"Cannot keep the data in {tempfile.gettempdir()}: {error}. Set TMPDIR to a folder with more room."
    )


class RowStore(Generic[Item]):
    def __init__(self, rows: Iterable[Item]) -> None:
        self._ends = array("q", [0])
        self._length = 0
        remaining = iter(rows)
        self._last_read: tuple[int, list[Item]] = (-1, [])
        self._file = TemporaryFile()
        while block := list(islice(remaining, _BLOCK_ROWS)):
            content = pickle.dumps(block)
            self._ends.append(self._file.append(content) + len(content))
            self._length += len(block)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Item:
        block, place = divmod(index, _BLOCK_ROWS)
        if block != self._last_read[0]:
            start = self._ends[block]
            self._last_read = block, pickle.loads(self._file.read(start, self._ends[block + 1] - start))
        return self._last_read[1][place]
