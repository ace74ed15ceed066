"""Writes a checkpoint's policy as a folder that `from_pretrained` opens. It needs no cluster and no GPU."""

import argparse
import json
import logging
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, TypeVar

from rlcore.checkpoint import MANIFEST, MODEL_FILES, Checkpoint, describe_file, is_ours
from rlcore.errors import UserError, exit_on_user_error, first_line, writing_files
from rlcore.origin import Origin
from rlcore.paths import absolute
from rlcore.secrets.redaction import printable
from rlcore.settings.schema.roles import WeightsSettings
from trainer.checkpoints.run_layout import launch_directory
from trainer.checkpoints.store import CheckpointStore
from trainer.evaluation.inherited import from_launch_directory
from trainer.observability.messages import showing_messages

logger = logging.getLogger(__name__)

Weights = TypeVar("Weights", bound=WeightsSettings)


def open_checkpoint(path: Path) -> Checkpoint:
    """Opens the checkpoint at `path`. If `path` is a run folder, opens its newest checkpoint."""
    store = CheckpointStore(path)
    newest = None if (path / MANIFEST).exists() else store.newest()[0]
    if newest is None and (path / "config.yaml").exists():
        raise UserError(f"The run folder {path} has no checkpoint. A finished run's model is in its final/.")
    return newest or Checkpoint.open(path)


def export_checkpoint(
    checkpoint: Checkpoint, target: Path, dtype: str | None = None, base_model: str | None = None, trust: bool = False
) -> None:
    import torch  # imported late, so that a wrong path is refused without seconds of imports

    from workers.model.loading import convert
    from workers.model.storage.saving import save_model
    from workers.model.storage.trained import open_trained
    from workers.model.storage.untrained import Untrained

    stored = checkpoint.manifest.settings["actor_rollout_ref"]["model"]
    path = base_model or from_launch_directory(stored["path"], launch_directory(checkpoint.path.parent))
    base = WeightsSettings(path=path, override_config=_without_code(stored["override_config"]), trust_remote_code=trust)
    base = _locate_base(base, checkpoint) if checkpoint.has_adapters else base
    with writing_files(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f"{target.name}.partial-") as scratch:
            if checkpoint.has_adapters:
                base = exported(base, Path(scratch))
            draft = Path(scratch) / "model"
            _copy_model_files(checkpoint, draft)
            model = open_trained(checkpoint, base, draft / "lora_adapter")
            torch_dtype = getattr(torch, dtype or json.loads((draft / "config.json").read_bytes())["dtype"])
            convert(model.parameters(), torch.device("cpu"), torch_dtype)
            if checkpoint.has_adapters:
                untrained = Untrained.of_model(model, base)
            else:
                untrained = Untrained.of_checkpoint(checkpoint)
            save_model(model, model.state_dict(), untrained, draft, torch_dtype)
            Origin(step=checkpoint.step, starting_model=checkpoint.manifest.identity.models["actor"]).write(draft)
            draft.replace(target)


def exported(model: Weights, folder: Path) -> Weights:
    """Takes a result of `locate`. If that is a checkpoint, exports it to a subfolder of `folder`, and names that."""
    from rlcore.pretrained import checkpoint_of

    path = checkpoint_of(model.path)
    if path is None:
        return model
    target = folder / describe_file(path / MANIFEST).sha256[:16]
    if not target.exists():
        logger.info(f"Reading the weights of {path}.")
        export_checkpoint(Checkpoint.open_lazily(path), target, trust=model.trust_remote_code)
    return model.model_copy(update={"path": str(target)})


def _locate_base(base: WeightsSettings, checkpoint: Checkpoint) -> WeightsSettings:
    """Finds the model that a LoRA checkpoint's adapters were trained on."""
    from rlcore.pretrained import checkpoint_of, locate, open_config

    need = f"{checkpoint.path} holds LoRA adapters alone, and needs the model that they were trained on."
    remedy = f"If that has moved, run python -m trainer.export {checkpoint.path} FOLDER --base_model MODEL."
    try:
        base = locate(base, "--base_model")
        open_config(base)  # a relative path that has gone can pass for a name on the hub
    except UserError as error:
        raise UserError(f"{need} {first_line(error)}\n{remedy}") from error
    if checkpoint_of(base.path) == checkpoint.path:
        raise UserError(f"{need} The stored path of that model now names the checkpoint itself.\n{remedy}")
    return base


def _without_code(overrides: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the entries of a stored `override_config` that would choose code to load, and not a model's shape."""
    return {
        name: _without_code(value) if isinstance(value, dict) else value
        for name, value in overrides.items()
        if not name.startswith("_") and name not in ("auto_map", "quantization_config")
    }


def _copy_model_files(checkpoint: Checkpoint, target: Path) -> None:
    """Copies only what the manifest's checksums cover. Any other entry could be a link to one of the user's files."""
    for name in map(Path, checkpoint.manifest.files):
        if name.is_relative_to(MODEL_FILES) and "lora" not in name.parts:
            copy = target / name.relative_to(MODEL_FILES)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkpoint.path / name, copy)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m trainer.export", description=__doc__)
    parser.add_argument("checkpoint", type=absolute, help="a global_step_N folder, or a run folder for its newest")
    parser.add_argument("target", type=absolute, help="a folder that is new or empty")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: the actor's compute type")
    parser.add_argument("--base_model", help="under LoRA, where the starting model is, if it has moved")
    parser.add_argument("--trust_remote_code", action="store_true", help="run code that comes with the model")
    options = parser.parse_args()
    with exit_on_user_error(), showing_messages(lambda text: print(printable(text), file=sys.stderr)):
        if options.target.exists() and not (options.target.is_dir() and not any(options.target.iterdir())):
            raise UserError(f"{options.target} exists already. Name a new folder.")
        checkpoint = open_checkpoint(options.checkpoint)
        if any(map(is_ours, options.target.resolve().parents)):
            raise UserError(
                f"{options.target} is inside a checkpoint, and would be deleted with it. Name another folder."
            )
        export_checkpoint(checkpoint, options.target, options.dtype, options.base_model, options.trust_remote_code)
    print(f"The model of step {checkpoint.step} is in {options.target}")


if __name__ == "__main__":
    main()
