"""Chooses the trained weights that `trainer.val_only` validates."""

from rlcore.checkpoint import Checkpoint
from rlcore.origin import Origin
from rlcore.paths import absolute
from rlcore.settings.schema import Settings
from trainer.checkpoints.run_layout import stored_settings, stored_trainer_settings
from trainer.observability.metrics_file import MetricsFile
from workers.roles.weight_sources import TrainedWeights


def weights_to_validate(settings: Settings, checkpoint: Checkpoint | None) -> TrainedWeights | None:
    """Returns the run's newest weights, from final/ or from `checkpoint`. None means the starting model."""
    required = settings.trainer.resume_mode == "resume_path"
    from_checkpoint = TrainedWeights.of_checkpoint(checkpoint, required) if checkpoint else None
    folder = absolute(settings.trainer.default_local_dir)
    if settings.trainer.resume_mode != "auto" or stored_trainer_settings(folder) is None:
        return from_checkpoint
    model = settings.actor_rollout_ref.model
    trained_from = stored_settings(folder).actor_rollout_ref.model
    if model.lora_adapter_path and not _is_same_place(model.lora_adapter_path, trained_from.lora_adapter_path):
        return None  # the launch asks for an adapter that this run did not start from
    final = folder / "final"
    if not final.is_dir():
        return from_checkpoint

    if origin := Origin.read(final):
        from_final = TrainedWeights(final, origin.step, origin.starting_model)
    elif _is_same_place(model.path, trained_from.path):
        steps = [step for step, _ in MetricsFile(folder / "metrics.jsonl").read()]
        from_final = TrainedWeights(final, max(steps, default=0), starting_model=None)
    else:
        return from_checkpoint
    return from_checkpoint if from_checkpoint and from_checkpoint.step >= from_final.step else from_final


def _is_same_place(first: str | None, second: str | None) -> bool:
    return bool(first and second and absolute(first).resolve() == absolute(second).resolve())
