"""A worker's side of vLLM or SGLang."""

import asyncio
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from ray.exceptions import RayError, RayTaskError
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from rlcore.errors import UserError, WorkersLost, first_line, writing_files
from rlcore.paths import absolute
from rlcore.pretrained import open_tokenizer, read_processor_files
from rlcore.settings.engines import TESTED_VERSIONS
from rlcore.settings.schema.roles import ModelSettings, WorkerSettings
from rlcore.settings.verl_keys import ROLLOUT
from rlcore.types import Completion, ImageUse, Metrics, Request
from workers.memory.device import GIB, DeviceMemory
from workers.model.architecture import Architecture
from workers.model.loading import compute_type
from workers.model.storage.saving import save_config
from workers.model.vision import placeholder_ids
from workers.rollout.external.backend import EngineLaunch
from workers.rollout.external.footprint import external_footprint, state_bytes_per_token
from workers.rollout.external.ipc_buckets import IpcBucket, packed
from workers.rollout.external.tensor_parallel import TensorParallelGroup
from workers.rollout.interface import check_request
from workers.weight_sync.buckets import Bucket, WeightSyncError, checked

_CPU_CACHE_BYTES = GIB  # on a CPU the engines take all of their cache at once, and never give it back
_ERROR_LINE = re.compile(r"\b\w*(?:Error|Exception): .+")
_FOLLOW_ON_ERROR = re.compile(
    r"root cause|initialization failed|during initialization|EOFError|ConnectionRe", re.IGNORECASE
)


class ExternalEngine:
    """A `RolloutEngine` on vLLM or SGLang, which the workers of a tensor-parallel group share.

    Each worker sends its own requests, and the copy of the weights on its own GPU.
    """

    out_of_memory_errors = 0  # vLLM and SGLang exit when they run out of memory

    def __init__(
        self,
        model: PreTrainedModel,
        architecture: Architecture,
        settings: WorkerSettings,
        longest_sequence: int,
        memory: DeviceMemory,
        device_thread: Executor,
        tp_group: TensorParallelGroup,
        images: ImageUse | None = None,
    ) -> None:
        """Moves `model` to the meta device, since only its parameters' names and shapes are needed.

        With `images`, `model` has its vision tower.
        """
        if images and settings.rollout.name == "sglang":
            raise UserError(f"The data has images, which sglang cannot be given. Set {ROLLOUT}.name to native or vllm.")
        self._images = images
        self._placeholder_ids = placeholder_ids(model)
        self._settings = settings
        self._longest_sequence = longest_sequence
        self._memory = memory
        self._device_thread = device_thread
        self._tp_group = tp_group
        self.dtype = compute_type(settings.rollout.dtype, memory.device)
        self.notes: list[str] = []
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        stored = model.state_dict()  # an engine may keep as a parameter what transformers keeps as a buffer
        self._buffers = [(name, buffer.clone()) for name, buffer in model.named_buffers() if name in stored]
        self._model = model.to("meta")
        self._model._weight_conversions = None  # names as in a checkpoint of this class, whatever the files had
        self._in_flight: dict[int, asyncio.Future[Completion]] = {}

        self.footprint = external_footprint(
            settings.rollout,
            devices=tp_group.size,
            weight_bytes=sum(shape.numel() for shape in self._shapes.values()) * self.dtype.itemsize,
            token_bytes=architecture.cache_width * self.dtype.itemsize
            + state_bytes_per_token(architecture.state_bytes, self._longest_sequence),
            kv_heads=min((shape.kv_heads for shape in architecture.cache_shapes), default=tp_group.size),
            vocabulary=model.get_output_embeddings().out_features,
        )

    def take_metrics(self) -> Metrics:
        return {}

    def start(self, cache_bytes: int) -> None:
        error_log = Path(self._tp_group.server.error_log.remote().future().result())
        folder = _config_folder(self._model, self.dtype, self._settings.model if self._images else None)
        launch = self._launch(folder, cache_bytes)
        try:
            self._tp_group.server.call_collective.remote("start", self._tp_group.member, launch).future().result()
        except RayError as error:
            raise self._failure_to_start(error, error_log) from error

    async def generate(self, request: Request) -> Completion:
        check_request(request, self._longest_sequence, self._in_flight)
        if request.images and not self._images:
            raise ValueError(f"Request {request.id} has images, and the engine was started without a vision tower.")
        self._in_flight[request.id] = asyncio.ensure_future(
            self._await_server(self._tp_group.server.generate.remote(request))
        )
        try:
            return await self._in_flight[request.id]
        finally:
            del self._in_flight[request.id]

    async def abort(self, request_id: int) -> None:
        result = self._in_flight.get(request_id)
        while result and not result.done():  # Ray may deliver an abort before its request
            await self._await_server(self._tp_group.server.abort.remote(request_id))
            await asyncio.wait([result], timeout=0.1)

    async def pause(self) -> None:
        await self._call_collective("pause")

    async def resume(self) -> None:
        await self._call_collective("resume")

    async def sleep(self) -> None:
        await self._call_collective("sleep")

    async def wake(self) -> None:
        await asyncio.wrap_future(self._device_thread.submit(self._memory.release))
        await self._call_collective("wake")

    async def load_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        ipc_buckets = self._ipc_buckets(buckets)
        try:
            self._raise_sync_errors(await self._call_collective("begin_sync"))
            while ipc_bucket := await asyncio.wrap_future(self._device_thread.submit(next, ipc_buckets, None)):
                self._raise_sync_errors(await self._call_collective("deliver", ipc_bucket))
        except WeightSyncError:
            await self._call_collective("end_sync", None)
            raise
        self._raise_sync_errors(await self._call_collective("end_sync", version))

    def _ipc_buckets(self, buckets: Iterable[Bucket]) -> Iterator[IpcBucket]:
        """Copies each bucket to memory that the engine can open. It is valid until the next one is requested."""
        for bucket in chain(checked(buckets, self._shapes), [self._buffers] if self._buffers else []):
            # The engines read checkpoints, in which experts are stored one by one.
            converted = revert_weight_conversion(self._model, dict(bucket))
            with packed(list(converted.items()), self._memory.device) as ipc_bucket:
                del converted  # The IPC bucket has its own copy.
                yield ipc_bucket

    async def _call_collective(self, action: str, argument: Any = None) -> Any:
        return await self._await_server(
            self._tp_group.server.call_collective.remote(action, self._tp_group.member, argument)
        )

    async def _await_server(self, reference: Any) -> Any:
        try:
            return await reference
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:  # SGLang ends the server's process along with its own
            raise WorkersLost(f"{self._settings.rollout.name} died. log.txt has its last output.") from error

    def _raise_sync_errors(self, errors: list[str]) -> None:
        if errors:
            raise WeightSyncError(f"{self._settings.rollout.name} did not accept the weights: {errors[0]}")

    def _launch(self, folder: str, cache_bytes: int) -> EngineLaunch:
        rollout = self._settings.rollout
        on_gpu = self._memory.device.type == "cuda"
        if not on_gpu:
            sequence = (self._longest_sequence + 128) * self.footprint.token  # with the engines' own padding
            enough = min(rollout.max_num_seqs * sequence, max(_CPU_CACHE_BYTES, 8 * sequence))
            cache_bytes = max(min(cache_bytes, enough), sequence)
        return EngineLaunch(
            settings=rollout,
            model_folder=folder,
            model=self._settings.model,
            images=self._images,
            placeholder_ids=self._placeholder_ids,
            dtype=str(self.dtype).removeprefix("torch."),
            longest_sequence=self._longest_sequence,
            devices=self._tp_group.size,
            on_gpu=on_gpu,
            weight_bytes=self.footprint.weights,
            token_bytes=self.footprint.token,
            cache_bytes=cache_bytes,
            working_bytes=self.footprint.working,
            free_bytes=self._memory.free_on_gpu() if on_gpu else 0,
            total_bytes=self._memory.total(),
        )

    def _failure_to_start(self, error: RayError, error_log: Path) -> UserError:
        """Explains a failed start. The cause is usually in a subprocess of the engine, which only logs it."""
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, UserError):
            return UserError(str(cause))
        printed = _ERROR_LINE.findall(error_log.read_text(errors="replace")) if error_log.is_file() else []
        last = next((line for line in reversed(printed) if not _FOLLOW_ON_ERROR.search(line)), first_line(cause))
        name = self._settings.rollout.name
        return UserError(
            f"{name} did not start. Its last error was {last[:600]}\n"
            f"log.txt has its output. The tested version is {TESTED_VERSIONS[name]}. "
            f"The built-in engine is {ROLLOUT}.name=native."
        )


def _config_folder(model: PreTrainedModel, dtype: torch.dtype, processor_of: ModelSettings | None) -> str:
    """Saves the model's config to a folder named by its hash, because vLLM's compile cache is keyed by the path.

    The tokenizer and the processor of `processor_of` go there too.
    """
    folders = absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rlcore/engine-configs"
    with writing_files(folders):
        folders.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folders) as scratch:
            draft = Path(scratch) / "config"
            save_config(model, draft, dtype)
            if processor_of:
                open_tokenizer(processor_of).save_pretrained(draft)
                for name, stored in read_processor_files(processor_of).items():
                    (draft / name).write_bytes(stored)
            content = b"".join(file.read_bytes() for file in sorted(draft.iterdir()) if file.is_file())
            folder = folders / hashlib.sha256(content).hexdigest()[:24]
            with suppress(OSError):  # it is there already
                draft.rename(folder)
    return str(folder)
