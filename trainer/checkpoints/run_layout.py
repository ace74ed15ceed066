"""Where a run's folder and its samples are, and the config.yaml that marks a folder as a run's."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from rlcore.errors import UserError, first_line
from rlcore.paths import absolute, replace_text
from rlcore.settings.limits import check_tree_size
from rlcore.settings.schema import Settings
from rlcore.settings.schema.trainer import TrainerSettings
from rlcore.settings.secrets import redacted_settings
from trainer.checkpoints.store import CheckpointStore

_HEADER = "# rlcore run folder, format "
_LAUNCH_RECORD = ".launch.json"
FORMAT = 1
SAMPLE_KEYS = {"rollouts": "rollout_data_dir", "validation": "validation_data_dir"}


def run_path(trainer: TrainerSettings) -> Path:
    """Returns the run folder. A `val_only` run uses a subfolder if a training run is there, so as not to replace it."""
    path = absolute(trainer.default_local_dir)
    earlier = stored_trainer_settings(path)
    trained_here = (earlier and not earlier.get("val_only")) or CheckpointStore(path).steps()
    return path / "val_only" if trainer.val_only and trained_here else path


def check_run_path(trainer: TrainerSettings) -> None:
    """Refuses a run folder that Ray would delete, or one that has checkpoints that rlcore did not write."""
    path = absolute(trainer.default_local_dir)
    if "working_dir_files" in path.parts and "runtime_resources" in path.parts:
        raise UserError(
            f"trainer.default_local_dir={trainer.default_local_dir} is inside the Ray job's working directory, which "
            "is deleted with the job.\nGive an absolute path, on storage that every node mounts."
        )
    if not (trainer.val_only and trainer.resume_mode == "disable"):
        CheckpointStore(path).refuse_foreign()


def write_config(folder: Path, settings: Settings) -> None:
    text = yaml.safe_dump(redacted_settings(settings), sort_keys=False, allow_unicode=True)
    replace_text(folder / "config.yaml", f"{_HEADER}{FORMAT}\n{text}")
    record = {"working_directory": os.getcwd(), "config_changed_at": (folder / "config.yaml").stat().st_ctime_ns}
    replace_text(folder / _LAUNCH_RECORD, json.dumps(record) + "\n")


def launch_directory(folder: Path) -> Path | None:
    """Where this user launched the folder's run. None if its config.yaml may come from someone else.

    No download, copy or archive can set a file's status change time, so one that still has it was written here.
    """
    try:
        record = json.loads((folder / _LAUNCH_RECORD).read_bytes())
        status = (folder / "config.yaml").stat()
        is_own = status.st_uid == os.getuid() and status.st_ctime_ns == record["config_changed_at"]
        return Path(record["working_directory"]) if is_own else None
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None


def stored_settings(folder: Path) -> Settings:
    """Reads the folder's config.yaml with secrets redacted, or returns the defaults if there is no such file.

    Earlier releases stored some secrets, and those are redacted too.
    """
    try:
        tree = yaml.safe_load((folder / "config.yaml").read_bytes())
        check_tree_size(tree)
        return Settings.model_validate(redacted_settings(Settings.model_validate(tree)))
    except FileNotFoundError:
        return Settings()
    except (ValueError, RecursionError, UserError, yaml.YAMLError) as error:
        raise UserError(
            f"{folder / 'config.yaml'} is not the settings of a run of this rlcore: {first_line(error)}"
        ) from error


def stored_trainer_settings(folder: Path) -> dict[str, Any] | None:
    """Returns the `trainer` section of the folder's config.yaml, or None if no run wrote the folder."""
    try:
        text = (folder / "config.yaml").read_text(encoding="utf-8")
        return dict(yaml.safe_load(text)["trainer"]) if text.startswith(_HEADER) else None
    except (OSError, ValueError, TypeError, KeyError, RecursionError, yaml.YAMLError):
        return None


def sample_folders(trainer: dict[str, Any]) -> dict[str, Path]:
    kinds = ["validation"] if trainer.get("val_only") else SAMPLE_KEYS
    return {kind: absolute(folder) for kind in kinds if (folder := trainer.get(SAMPLE_KEYS[kind]))}
