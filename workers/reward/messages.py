"""What the driver and a reward process say to each other, over a socket and through shared memory."""

import asyncio
import mmap
import os
import pickle
import socket
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle

from rlcore.rewards.scorer import RewardNeeds
from rlcore.sandbox import open_sandbox
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Grade, Response

_LENGTH = struct.Struct("Q")
_STATUS = struct.Struct("qd")
_NO_CALL = -1


@dataclass(frozen=True)
class RewardSpec:
    """The driver's first message: all that a process needs to load the reward."""

    custom: CustomRewardSettings
    settings: RewardSettings
    plugins: Sequence[str]
    columns: Collection[str]
    preload: Sequence[str]  # modules to import before any deadline runs
    import_path: list[str]  # the driver's `sys.path`
    pickled_functions: bytes | None  # if a Python caller gave the reward

    @property
    def process_count(self) -> int:
        return self.settings.num_workers or min(os.cpu_count() or 1, 8)

    @property
    def process_settings(self) -> RewardSettings:
        """The settings of one process, which has an equal share of the programs that may run at once."""
        sandbox = self.settings.sandbox_fusion
        share = max(open_sandbox(sandbox).max_concurrent // self.process_count, 1)
        return self.settings.model_copy(update={"sandbox_fusion": sandbox.model_copy(update={"max_concurrent": share})})


@dataclass(frozen=True)
class GradeRequest:
    """The driver sends one for each `Ready`."""

    call: int
    responses: list[Response]


@dataclass(frozen=True)
class Loaded:
    needs: RewardNeeds


@dataclass(frozen=True)
class LoadFailed:
    error: str


@dataclass(frozen=True)
class Ready:
    """The process has nothing to compute: it has no calls, or all of them are awaiting something."""


@dataclass(frozen=True)
class Graded:
    call: int
    grades: list[Grade]


@dataclass(frozen=True)
class TimedOut:
    """The call passed its deadline while it was awaiting something, and has been cancelled."""

    call: int


class ThreadStatus:
    """Says which call has a process's main thread, and when the driver should take that thread to be stuck.

    It is in shared memory, since a process that is stuck or dead sends no message.
    """

    def __init__(self, descriptor: int) -> None:
        """`descriptor` is that of a file which both processes have open."""
        os.ftruncate(descriptor, _STATUS.size)
        self._memory = mmap.mmap(descriptor, _STATUS.size)

    def write(self, call: int | None, stuck_at: float) -> None:
        """`stuck_at` is on the clock of `time.monotonic`, which all processes share."""
        # `pack_into` would clear the memory first, and the driver could read it in between.
        self._memory[:] = _STATUS.pack(_NO_CALL if call is None else call, stuck_at)

    def read(self) -> tuple[int | None, float]:
        call, stuck_at = _STATUS.unpack(self._memory[:])
        return None if call == _NO_CALL else call, stuck_at


def encode(message: object) -> bytes:
    body = cloudpickle.dumps(message)  # a row may hold an object whose class the calling script defines
    return _LENGTH.pack(len(body)) + body


def receive(connection: socket.socket) -> Any:
    """Blocks until a whole message has come. Raises EOFError if the other end has closed."""
    (length,) = _LENGTH.unpack(_receive_exactly(connection, _LENGTH.size))
    return pickle.loads(_receive_exactly(connection, length))


async def receive_async(reader: asyncio.StreamReader) -> Any:
    """Raises EOFError if the other end has closed."""
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return pickle.loads(await reader.readexactly(length))


def _receive_exactly(connection: socket.socket, length: int) -> bytearray:
    received = bytearray()
    while len(received) < length:
        chunk = connection.recv(min(length - len(received), 2**20))
        if not chunk:
            raise EOFError
        received += chunk
    return received
