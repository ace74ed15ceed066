"""Reads the `.metadata` of a `torch.distributed.checkpoint` folder without running code from it.

The file is a pickle, and torch's own reader would call whatever it names.
"""

import pickle
import re
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem, metadata

from rlcore.checkpoint import SHARD_SUFFIX
from rlcore.errors import UserError, first_line

_SHARD_FILE = re.compile(rf"__\d+_\d+{re.escape(SHARD_SUFFIX)}")
_METADATA_TYPES = (
    metadata.Metadata,
    metadata.MetadataIndex,
    metadata.StorageMeta,
    metadata.TensorStorageMetadata,
    metadata.ChunkStorageMetadata,
    metadata.TensorProperties,
    metadata._MEM_FORMAT_ENCODING,
    filesystem._StorageInfo,
)


def _memory_format(_: object, name: str) -> Any:
    """Stands in for `getattr`, by which the first releases of Python 3.11 pickle a member of an enum."""
    return metadata._MEM_FORMAT_ENCODING[name]


_ALLOWED: dict[tuple[str, str], Any] = {
    **{(kind.__module__, kind.__name__): kind for kind in _METADATA_TYPES},
    **{("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    ("torch", "Size"): torch.Size,
    ("torch.serialization", "_get_layout"): torch.serialization._get_layout,
    ("builtins", "getattr"): _memory_format,
    # The folder that was written to, which nothing reads. Python 3.13 has the class in another module.
    ("pathlib", "PosixPath"): PurePosixPath,
    ("pathlib._local", "PosixPath"): PurePosixPath,
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module[:100]}.{name[:100]}, which no checkpoint needs")
        return _ALLOWED[module, name]


def read_metadata(folder: Path) -> metadata.Metadata:
    """Returns the index of the tensors in `folder`. Every shard that it names is a file of that folder."""
    path = folder / ".metadata"
    try:
        with path.open("rb") as file:
            index = _MetadataUnpickler(file).load()
        _check_index(index)
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {first_line(error)}") from error
    except Exception as error:  # a pickle that is not an index can fail in any way
        raise UserError(
            f"{path} is not what rlcore writes: {first_line(error)}. Nothing in it was run. Use another checkpoint."
        ) from error
    return index


def _check_index(index: Any) -> None:
    if not isinstance(index, metadata.Metadata):
        raise ValueError("it is not an index of tensors")
    for location in index.storage_data.values():
        if not _SHARD_FILE.fullmatch(location.relative_path):
            raise ValueError(f"it names {location.relative_path[:200]!r}, which is not a shard file in its folder")
        if location.transform_descriptors:
            raise ValueError("it asks for an extension to decode its shards")
