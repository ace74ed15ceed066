"""The driver's end of one reward process."""

import asyncio
import multiprocessing
import socket
import time
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from workers.reward import process
from workers.reward.calls import Call
from workers.reward.messages import GradeRequest, RewardSpec, ThreadStatus, encode, receive_async

LOAD_SECONDS = 600
_WATCH_SECONDS = 0.1


class ProcessHandle:
    """Starts a reward process, talks to it, and kills it if its main thread is stuck."""

    def __init__(self, spec: RewardSpec, output: Connection) -> None:
        self.calls: dict[int, Call] = {}
        self.is_loaded = False
        self.is_ready = False
        self.is_retiring = False  # it gets no more calls, and is killed once those that it has are answered
        self.was_stuck = False
        self.last_running_call: int | None = None  # the call that had the main thread when the process ended
        self.exit_code: int | None = None
        self._is_killed = False
        self._status = ThreadStatus(stuck_at=time.monotonic() + LOAD_SECONDS)
        self._socket, theirs = socket.socketpair()
        spawn = multiprocessing.get_context("spawn")  # a fork would copy Ray's threads in mid-flight
        self._process = spawn.Process(target=process.main, args=(spec, theirs, self._status, output), daemon=True)
        with theirs:
            self._process.start()

    def has_room_for(self, call: Call) -> bool:
        if not self.is_ready or self.is_retiring or self._is_killed:
            return False
        return all(len(self.calls) < each.max_calls_in_process for each in (call, *self.calls.values()))

    def send(self, call: Call, columns: Collection[str]) -> None:
        """Of each row's columns, only `columns` are sent."""
        responses = [
            replace(response, columns={name: response.columns.get(name) for name in columns})
            for response in call.responses
        ]
        self._writer.write(encode(GradeRequest(call.number, responses)))
        self.calls[call.number] = call
        self.is_ready = False

    async def messages(self) -> AsyncIterator[Any]:
        """Yields the process's messages until it has ended."""
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        watching = asyncio.create_task(self._watch())
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    yield await receive_async(reader)
            await watching
        finally:
            watching.cancel()
            self._writer.close()

    def kill(self) -> None:
        """Ends the process and all that it started. Messages that it has already sent are still delivered."""
        if self._is_killed:
            return
        self._is_killed = True
        self.last_running_call, _ = self._status.read()
        self._process.kill()
        self._process.join()
        self.exit_code = self._process.exitcode
        self._process.close()  # this closes the pipe that the process's watcher reads, which then kills the children
        with suppress(OSError):  # the socket is closed already if the connection was reset
            self._socket.shutdown(socket.SHUT_RD)  # a child that has left the process group may hold the other end

    async def _watch(self) -> None:
        while not self._is_killed:
            _, stuck_at = self._status.read()
            if not self._process.is_alive():
                self.kill()
            elif time.monotonic() > stuck_at:
                self.was_stuck = True
                self.kill()
            else:
                await asyncio.sleep(_WATCH_SECONDS)
