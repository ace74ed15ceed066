"""The Ray actor that holds one engine for a tensor-parallel group. Workers never import the engine's packages."""

import asyncio
import os
import pickle
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rlcore.errors import UserError, WorkersLost, first_line
from rlcore.types import Completion, Request
from workers.rollout.external.backend import Backend, EngineLaunch
from workers.rollout.external.images import RequestImages
from workers.rollout.external.ipc_buckets import IpcBucket
from workers.rollout.external.resumable_requests import ResumableRequests
from workers.rollout.stop_strings import StopMatchers


class EngineServer:
    def __init__(self, members: int, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        self._members = members
        self._arrived: dict[int, Any] = {}  # the argument of each member that waits in `call_collective`
        self._pending_result: asyncio.Future[Any] | None = None
        self._paused = False
        self._has_weights = False
        self._has_cache = False
        self._weights_are_complete = False

    async def error_log(self) -> str:
        """The path of this process's standard error, which the engine's subprocesses inherit."""
        return os.readlink("/proc/self/fd/2")

    async def generate(self, request: Request) -> Completion:
        with _as_plain_errors():
            return await self._requests.generate(request)

    async def abort(self, request_id: int) -> None:
        with _as_plain_errors():
            await self._requests.abort(request_id)

    async def call_collective(self, action: str, member: int, argument: Any) -> Any:
        """Waits until every member has asked for `action`, and does it once, with all their arguments."""
        if self._pending_result is None:
            self._pending_result = asyncio.get_running_loop().create_future()
        result = self._pending_result
        self._arrived[member] = argument
        if len(self._arrived) == self._members:
            arguments = [self._arrived[rank] for rank in sorted(self._arrived)]
            self._arrived = {}
            self._pending_result = None
            try:
                with _as_plain_errors():
                    result.set_result(await getattr(self, f"_{action}")(arguments))
            except Exception as error:
                result.set_exception(error)
        return await result

    async def _start(self, launches: list[EngineLaunch]) -> None:
        launch = launches[0]
        images = RequestImages(launch.model, launch.images, getattr(torch, launch.dtype)) if launch.images else None
        self._backend = _start_backend(launch)
        self._requests = ResumableRequests(self._backend, StopMatchers(launch.model), images)
        await self._backend.sleep()

    async def _pause(self, _: object) -> None:
        self._paused = True
        await self._requests.pause()

    async def _resume(self, _: object) -> None:
        self._paused = False
        await self._resume_if_ready()

    async def _sleep(self, _: object) -> None:
        await self._requests.pause()
        if self._has_weights:
            if not self._has_cache:  # vLLM sleeps only from fully awake
                await self._backend.wake_cache()
            await self._backend.sleep()
        self._has_weights = False
        self._has_cache = False
        self._weights_are_complete = False

    async def _wake(self, _: object) -> None:
        # A CPU keeps the weights through sleep, so this is checked, and not left for a GPU to show.
        assert self._weights_are_complete, "sleep dropped the engine's weights, and no sync has replaced them"
        if not self._has_cache:
            await self._backend.wake_cache()
            self._has_cache = True
        await self._resume_if_ready()

    async def _begin_sync(self, _: object) -> list[str]:
        if self._has_cache:
            await self._requests.freeze()
        self._weights_are_complete = False
        self._requests.syncs += 1
        if not self._has_weights:
            await self._backend.wake_weights()
            self._has_weights = True
        return await self._backend.begin_sync()

    async def _deliver(self, ipc_buckets: list[IpcBucket]) -> list[str]:
        return await self._backend.deliver(pickle.dumps(ipc_buckets))

    async def _end_sync(self, versions: list[int | None]) -> list[str]:
        """Finishes a weight sync and returns its errors. A member whose sync has failed passes None as its version."""
        errors = await self._backend.end_sync()
        if not errors and None not in versions:
            await self._backend.label_weights(versions[0] or 0)
            self._weights_are_complete = True
            await self._resume_if_ready()
        return errors

    async def _resume_if_ready(self) -> None:
        if self._has_cache and self._weights_are_complete and not self._paused:
            await self._requests.resume()


def _start_backend(launch: EngineLaunch) -> Backend:
    if launch.settings.name == "vllm":
        from workers.rollout.external.vllm_backend import VllmBackend

        return VllmBackend(launch)
    from workers.rollout.external.sglang_backend import SglangBackend

    return SglangBackend(launch)


@contextmanager
def _as_plain_errors() -> Iterator[None]:
    """Converts the engine's exceptions to our own types, so that unpickling them does not import the engine."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        traceback.print_exc()
        if type(error).__name__ == "EngineDeadError":
            raise WorkersLost("vllm died. log.txt has its last output.") from None
        raise RuntimeError(f"{type(error).__name__}: {first_line(error)}") from None
