"""Settings that pass a dry run, and that a real run is refused for if it needs them."""

import os
from collections.abc import Iterator

from rlcore.errors import UserError
from rlcore.paths import absolute
from rlcore.settings.schema import Settings


def unbuilt(settings: Settings, total_steps: int | None = None) -> Iterator[str]:
    """What the launch asks for and cannot have, each with its remedy. It looks at no file."""
    trainer = settings.trainer
    steps = total_steps or trainer.total_training_steps
    if trainer.resume_mode == "resume_path":
        yield (
            "trainer.resume_mode=resume_path: resuming is not built yet. To start from a checkpoint's merged weights, "
            "give them as actor_rollout_ref.model.path, and set trainer.resume_mode=disable."
        )
    if steps and 0 < trainer.save_freq <= steps and not trainer.val_only:
        yield (
            f"trainer.save_freq={trainer.save_freq}: checkpoints are not built yet, and one falls due within {steps:,} "
            "steps. Set trainer.save_freq=-1. The model is still saved in final/, and with trainer.test_freq in best/."
        )


def refuse_unbuilt(settings: Settings, total_steps: int | None = None) -> None:
    faults, folder = list(unbuilt(settings, total_steps)), absolute(settings.trainer.default_local_dir)
    if settings.trainer.resume_mode == "auto" and os.path.exists(folder / "latest_checkpointed_iteration.txt"):
        faults.append(
            f"trainer.resume_mode=auto: {folder} holds a checkpoint, and resuming is not built yet. To start afresh, "
            "choose another trainer.default_local_dir, or set trainer.resume_mode=disable."
        )
    if faults:
        raise UserError("\n".join(faults))
