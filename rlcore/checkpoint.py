"""The checkpoint format, apart from its tensors. docs/checkpoints.md describes it."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from rlcore.errors import UserError, first_line

FORMAT = 1
MANIFEST = "checkpoint.json"
SHARD_SUFFIX = ".distcp"  # of the files that hold the tensors, one for each role and rank
MODEL_FILES = "model"  # the actor's config and tokenizer
ADAPTER_CONFIG = "lora/adapter_config.json"  # in there. Beside the config, transformers would take it for the model


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class StoredFile(_Record):
    size: int
    sha256: str


class Progress(_Record):
    """All that the driver carries from one step to the next. Schedules and seeds follow from the step."""

    step: int = 0
    epoch: int = 0
    place: int = 0  # of the next prompt, in that epoch
    pending: list[tuple[int, int]] = []  # the epoch and place of earlier prompts that were under way, and not trained
    kl_coefficient: float | None = None  # if a controller adapts it
    rollbacks: int = 0  # each has lowered the actor's learning rate
    unvalidated: dict[str, int | float] | None = {}  # the step's figures, while it has yet to be validated and logged


class Identity(_Record):
    """Digests of content, so that files may move."""

    training_data: str
    validation_data: str
    models: dict[str, str]  # by role, of the weights that the run started from


class Manifest(_Record):
    format: int = FORMAT
    run_id: str
    progress: Progress
    identity: Identity
    settings: dict[str, Any]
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

    @classmethod
    def open(cls, path: Path) -> Self:
        """Reads every file, to see that it is as it was written."""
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
            checkpoint = cls(path, Manifest.model_validate(content))
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{path / MANIFEST} is damaged: {first_line(error)}.") from error
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{path / MANIFEST} is missing.") from None
        except OSError as error:
            raise UserError(f"Cannot read the checkpoint: {error}") from error
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(checkpoint._verify, checkpoint.manifest.files))
        return checkpoint

    @property
    def step(self) -> int:
        return self.manifest.progress.step

    @property
    def has_adapters(self) -> bool:
        return f"{MODEL_FILES}/{ADAPTER_CONFIG}" in self.manifest.files

    def _verify(self, name: str) -> None:
        path, written = self.path / name, self.manifest.files[name]
        try:
            if (size := path.stat().st_size) != written.size:
                raise DamagedCheckpoint(f"{path} is damaged: it has {size:,} bytes, and had {written.size:,}.")
            if describe_file(path) != written:
                raise DamagedCheckpoint(f"{path} is damaged: its checksum differs.")
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{path} is missing.") from None
        except OSError as error:
            raise UserError(f"Cannot read the checkpoint: {error}") from error


def describe_file(path: Path) -> StoredFile:
    with path.open("rb") as file:
        return StoredFile(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


def is_ours(path: Path) -> bool:
    """Even if it has lost its manifest."""
    return (path / MANIFEST).exists() or all(
        (path / n).exists() for n in ("actor/.metadata", f"{MODEL_FILES}/config.json")
    )


def not_ours(path: Path) -> str:
    return (
        f"{path} is not a checkpoint of rlcore's, which would have a {MANIFEST}. It is left as it is.\n"
        "To start from a checkpoint of verl's, merge it: python -m verl.model_merger merge --backend fsdp "
        "--local_dir CHECKPOINT/actor --target_dir MERGED\n"
        "Then set actor_rollout_ref.model.path=MERGED, a new trainer.default_local_dir and trainer.resume_mode=auto."
    )


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
