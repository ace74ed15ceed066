"""The driver's end of one reward process."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rlcore.images.marks import marks_in_columns
from rlcore.rewards.scorer import RewardNeeds
from workers.reward.calls import Call
from workers.reward.messages import GradeRequest, RewardSpec, ThreadStatus, encode, receive_async

LOAD_SECONDS = 600
_WATCH_SECONDS = 0.1
# A fork would copy Ray's threads in mid-flight, and multiprocessing's spawn would run the user's script again.
_PROGRAM = """
import sys
sys.path[:] = sys.argv[3:]
descriptors = map(int, sys.argv[1:3])
del sys.argv[1:]
from workers.reward.process import main
main(*descriptors)
"""


class ProcessHandle:
    """Starts a reward process, talks to it, and kills it if its main thread is stuck."""

    def __init__(self, spec: RewardSpec, output: int) -> None:
        """All that the process and its children print goes to the file descriptor `output`."""
        self._spec = spec
        self.calls: dict[int, Call] = {}
        self.is_loaded = False
        self.is_ready = False
        self.is_retiring = False  # it gets no more calls, and is killed once those that it has are answered
        self.was_stuck = False
        self.last_running_call: int | None = None  # the call that had the main thread when the process ended
        self.exit_code: int | None = None
        self._is_killed = False
        self._socket, theirs = socket.socketpair()
        with theirs, open(os.memfd_create("reward-status"), "r+b") as status:
            self._status = ThreadStatus(status.fileno())
            self._status.write(None, stuck_at=time.monotonic() + LOAD_SECONDS)
            descriptors = [theirs.fileno(), status.fileno()]
            import_path = [entry for entry in sys.path if type(entry) is str]  # the spec brings the user's folders
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, descriptors), *import_path],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                start_new_session=True,
            )

    def has_room_for(self, call: Call) -> bool:
        if not self.is_ready or self.is_retiring or self._is_killed:
            return False
        return all(len(self.calls) < each.max_calls_in_process for each in (call, *self.calls.values()))

    def send(self, call: Call, needs: RewardNeeds) -> None:
        """Sends only the columns, images and details that the reward takes."""
        responses = [
            replace(
                response,
                columns={name: response.columns.get(name) for name in needs.columns},
                details=response.details if needs.details else None,
                images=response.images if marks_in_columns(response.columns, needs.asked_columns) else (),
            )
            for response in call.responses
        ]
        self._writer.write(encode(GradeRequest(call.number, responses)))
        self.calls[call.number] = call
        self.is_ready = False

    async def messages(self) -> AsyncIterator[Any]:
        """Yields the process's messages until it has ended."""
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._writer.write(encode(self._spec))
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
        self.exit_code = self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()  # the process's watcher reads this pipe, and then kills the children
        with suppress(OSError):  # the socket is closed already if the connection was reset
            self._socket.shutdown(socket.SHUT_RD)  # a child that has left the process group may hold the other end

    async def _watch(self) -> None:
        while not self._is_killed:
            _, stuck_at = self._status.read()
            if self._process.poll() is not None:
                self.kill()
            elif time.monotonic() > stuck_at:
                self.was_stuck = True
                self.kill()
            else:
                await asyncio.sleep(_WATCH_SECONDS)
