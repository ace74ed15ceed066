"""The checkpoint format, apart from its tensors. docs/checkpoints.md describes it."""

import hashlib
import json
import re
import stat
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from rlcore.errors import UserError, first_line

FORMAT = 1
MANIFEST = "checkpoint.json"
PASS_RATES = "pass_rates.bin"
SHARD_SUFFIX = ".distcp"  # of the files that hold the tensors, one for each role and rank
MODEL_FILES = "model"  # the actor's config and tokenizer
VISION_TOWER = "vision_tower"  # names the fingerprint of the actor's tower, in a run with images
ADAPTER_CONFIG = "lora/adapter_config.json"  # under MODEL_FILES; a subfolder, or transformers would load it
CHECKPOINT_NAME = re.compile(r"global_step_(\d+)")
_HASHING_THREADS = 8
_HASHING_BLOCK_BYTES = 2**20


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class StoredFile(_Record):
    size: int
    sha256: str


class Progress(_Record):
    """The driver's state from one step to the next. Schedules and seeds are derived from the step."""

    step: int = 0
    epoch: int = 0
    place: int = 0  # the next prompt's position in that epoch
    pending: list[tuple[int, int]] = []  # (epoch, place) of earlier prompts that were started but not trained on
    length_quantiles: list[int] = []  # this and the next are the state of a `LengthHistory`
    relative_lengths: str = ""
    kl_coefficient: float | None = None  # if a controller adapts it
    rollbacks: int = 0  # each one has lowered the actor's learning rate
    unvalidated: dict[str, int | float] | None = {}  # the step's metrics, until it has been validated and logged
    pass_rates: bytes = Field(default=b"", exclude=True, repr=False)  # `PassRates.stored`, in a file of its own


class Identity(_Record):
    """What a run was started from, as content hashes, so that its files can be moved."""

    training_data: str
    validation_data: str
    models: dict[str, str]  # by role or `VISION_TOWER`, of the weights that the run started from
    inputs: dict[str, str] = {}  # by name, of the reward file, the tokenizer and the like. Early releases have none


class Manifest(_Record):
    format: int = FORMAT
    run_id: str
    progress: Progress
    identity: Identity
    settings: dict[str, Any]
    recovery: bool = False  # a recovery checkpoint is deleted once a newer checkpoint is complete
    files: dict[str, StoredFile] = {}

    def to_json(self) -> str:
        content = self.model_dump()
        return json.dumps(content | {"sha256": _digest(content)}, indent=1) + "\n"


class DamagedCheckpoint(UserError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest
    unverified: tuple[str, ...] = ()  # the shard files that must still be hashed before anything is read from them

    @classmethod
    def open(cls, path: Path) -> Self:
        """Checks every file against the manifest, in this process."""
        return cls.open_lazily(path).verified()

    @classmethod
    def open_lazily(cls, path: Path) -> Self:
        """Checks every file's size, and hashes all but the shard files. Those are left to whoever loads them."""
        if not is_ours(path):
            if (path / "actor").is_dir():
                raise UserError(not_ours(path))
            raise UserError(f"There is no checkpoint at {path}. One is a folder global_step_N, with a {MANIFEST}.")
        try:
            content = json.loads((path / MANIFEST).read_bytes())
            if content["format"] > FORMAT:
                raise UserError(
                    f"{path} is in format {content['format']}, and this rlcore reads up to {FORMAT}. Upgrade it."
                )
            if content.pop("sha256") != _digest(content):
                raise ValueError("its checksum differs")
            manifest = Manifest.model_validate(content)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamagedCheckpoint(f"{path / MANIFEST} is damaged: {first_line(error)}.") from error
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{path / MANIFEST} is missing.") from None
        except OSError as error:
            raise UserError(f"Cannot read the checkpoint: {error}") from error
        shard_files = tuple(name for name in manifest.files if name.endswith(SHARD_SUFFIX))
        checkpoint = cls(path, manifest, unverified=shard_files)
        for name in manifest.files:
            checkpoint._check_size(name)
        checkpoint.verify(name for name in manifest.files if name not in shard_files)
        return checkpoint

    @property
    def step(self) -> int:
        return self.manifest.progress.step

    @property
    def has_adapters(self) -> bool:
        return f"{MODEL_FILES}/{ADAPTER_CONFIG}" in self.manifest.files

    def read_pass_rates(self) -> bytes:
        """Checkpoints of supervised runs and of earlier releases have none."""
        try:
            return (self.path / PASS_RATES).read_bytes() if PASS_RATES in self.manifest.files else b""
        except OSError as error:
            raise UserError(f"Cannot read the checkpoint: {error}") from error

    def verified(self) -> Self:
        """Hashes the remaining files in this process, and returns the checkpoint with none left to verify."""
        self.verify(self.unverified)
        return replace(self, unverified=())

    def verify(self, names: Iterable[str], on_progress: Callable[[], None] = lambda: None) -> None:
        """Hashes the named files in parallel, and raises `DamagedCheckpoint` if one differs from the manifest."""

        def verify_file(name: str) -> None:
            try:
                found = describe_file(self.path / name, on_progress)
            except OSError as error:  # the file was there at `open_lazily`, so this node may just be unable to see it
                raise UserError(f"Cannot read the checkpoint: {error}") from error
            if found != self.manifest.files[name]:
                raise DamagedCheckpoint(f"{self.path / name} is damaged: its checksum differs.")

        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            list(threads.map(verify_file, names))

    def _check_size(self, name: str) -> None:
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise DamagedCheckpoint(f"{self.path / MANIFEST} names {name[:200]!r}, which is outside the checkpoint.")
        path = self.path / name
        written = self.manifest.files[name].size
        try:
            status = path.stat()
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{path} is missing.") from None
        except OSError as error:
            raise UserError(f"Cannot read the checkpoint: {error}") from error
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
            raise DamagedCheckpoint(f"{path} is damaged: it is not a regular file.")
        if status.st_size != written:
            raise DamagedCheckpoint(f"{path} is damaged: it has {status.st_size:,} bytes, and had {written:,}.")


def describe_file(path: Path, on_progress: Callable[[], None] = lambda: None) -> StoredFile:
    """Reads the whole file, and calls `on_progress` after each block."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_HASHING_BLOCK_BYTES):
            digest.update(block)
            on_progress()
        return StoredFile(size=file.tell(), sha256=digest.hexdigest())


def checkpoint_steps(folder: Path) -> list[int]:
    """Returns the steps that have a checkpoint in a run folder, in ascending order."""
    names = (CHECKPOINT_NAME.fullmatch(path.name) for path in folder.glob("global_step_*"))
    return sorted(int(name[1]) for name in names if name)


def is_run_folder(path: Path) -> bool:
    has_a_run = (path / "config.yaml").is_file() and any(
        (path / name).exists() for name in ("log.txt", "metrics.jsonl")
    )
    return not (path / "config.json").is_file() and (has_a_run or bool(checkpoint_steps(path)))


def is_ours(path: Path) -> bool:
    """Returns whether rlcore wrote the checkpoint at `path`, even if its manifest is missing."""
    return (path / MANIFEST).exists() or all(
        (path / n).exists() for n in ("actor/.metadata", f"{MODEL_FILES}/config.json")
    )


def not_ours(path: Path) -> str:
    """Returns the error message for a checkpoint that another framework wrote."""
    return (
        f"{path} is not a checkpoint of rlcore's, which would have a {MANIFEST}. It is left as it is.\n"
        "To start from a checkpoint of verl's, merge it: python -m verl.model_merger merge --backend fsdp "
        "--local_dir CHECKPOINT/actor --target_dir MERGED\n"
        "Then set actor_rollout_ref.model.path=MERGED, a new trainer.default_local_dir and trainer.resume_mode=auto."
    )


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
