"""Writes and reads a `torch.distributed.checkpoint` folder with one shard in host memory at a time."""

import hashlib
import os
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo  # it is pickled in every .metadata, so it is stable
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from rlcore.checkpoint import SHARD_SUFFIX, StoredFile
from rlcore.errors import UserError, first_line
from workers.cluster import heartbeat
from workers.fsdp.shard_metadata import read_metadata


@torch.no_grad()
def write_shards(
    tensors: Mapping[str, Tensor], get_shard: Callable[[str], Tensor], folder: Path, group: dist.ProcessGroup
) -> dict[str, StoredFile]:
    """Every rank calls this, on any thread. Returns the file that this rank wrote, by its path in the checkpoint.

    `tensors` [any shapes] only give the shapes, types and sharding, so they may be offloaded or in use.
    The values come from `get_shard(name)`, which returns this rank's part of a tensor on the CPU.
    """
    writer = _ShardWriter(folder, get_shard)
    try:
        dcp.save(dict(tensors), storage_writer=writer, process_group=group)
    except dcp.CheckpointException as error:  # a BaseException that holds the error of each rank that failed
        cause, _ = next(iter(error.failures.values()))
        raise UserError(first_line(cause)) from None
    return writer.files


class ShardReader:
    """Reads tensors one by one, however they were sharded when they were saved. It makes no collective calls."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reader = dcp.FileSystemReader(folder)
        self._metadata = read_metadata(folder)
        self._reader.set_up_storage_reader(self._metadata, is_coordinator=False)
        entries = self._metadata.state_dict_metadata
        self.entries = {name: entry for name, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}

    @torch.no_grad()
    def read_into(self, name: str, target: Tensor) -> None:
        """Fills `target` [the saved tensor's shape], which may be on any device. A DTensor gets its local shard."""
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner({name: target}, self._metadata)
        # Each item is one saved shard. Given several, the reader would hold one while it loads the next.
        for item in planner.create_local_plan().items:
            heartbeat.beat()
            try:
                self._reader.read_data(dcp.LoadPlan([item]), planner).wait()
            except OSError as error:
                raise UserError(f"Cannot read {self._folder}: {first_line(error)}") from error
            except pickle.UnpicklingError as error:  # torch's reader loads shards with weights_only=True
                raise UserError(
                    f"{self._folder} is not what rlcore writes: {name} is stored as something other than a tensor. "
                    "Nothing in it was run. Use another checkpoint."
                ) from error


class _ShardWriter(dcp.FileSystemWriter):
    """Writes the same files as its base class, which keeps every tensor alive until the rank's file is closed.

    This one drops each shard before it asks for the next, and hashes the file as it writes it.
    """

    def __init__(self, folder: Path, get_shard: Callable[[str], Tensor]) -> None:
        super().__init__(folder)
        self._folder = folder
        self._get_shard = get_shard
        self.files: dict[str, StoredFile] = {}

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        file_name = f"__{dist.get_rank()}_0{SHARD_SUFFIX}"
        results = []
        with (self._folder / file_name).open("wb") as file:
            stream = _HashingStream(file)
            for item in plan.items:
                offset = stream.size
                stream.save(self._get_shard(item.index.fqn))
                length = stream.size - offset
                location = _StorageInfo(relative_path=file_name, offset=offset, length=length)
                results.append(WriteResult(index=item.index, size_in_bytes=length, storage_data=location))
            file.flush()
            os.fsync(file.fileno())
        self.files[f"{self._folder.name}/{file_name}"] = StoredFile(size=stream.size, sha256=stream.hash.hexdigest())
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done


class _HashingStream:
    """Appends tensors to a file with `torch.save`, and keeps the size and the hash of what it has written."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._error: OSError | None = None
        self.size = 0
        self.hash = hashlib.sha256()

    def save(self, tensor: Tensor) -> None:
        """`tensor` [any shape] is on the CPU."""
        torch.save(tensor, cast(IO[bytes], self))
        if self._error:
            raise self._error

    def write(self, data: memoryview) -> int:
        # An error waits until `torch.save` returns, which would replace it with one that does not name the cause.
        if self._error is None:
            try:
                self.size += self._file.write(data)
                self.hash.update(data)
            except OSError as error:
                self._error = error
        return len(data)

    def flush(self) -> None:
        """`torch.save` calls this after each tensor. The file's owner flushes it once, at the end."""
