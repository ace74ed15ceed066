"""The disk space that a run takes. All sizes are in bytes."""

from dataclasses import dataclass

from rlcore.settings.schema.trainer import TrainerSettings
from trainer.estimation.fit import Fit

_SAMPLE_BYTES_A_TOKEN = 30


@dataclass(frozen=True)
class Disk:
    checkpoint: int
    checkpoints: int | None  # the most at once; None if that depends on the size of the data
    model: int  # final/, or best/
    models: int
    samples_a_step: int  # at most
    steps: int | None

    @property
    def total(self) -> int:
        """With one checkpoint, and one step's samples, where their numbers are not known."""
        samples = (self.steps or 1) * self.samples_a_step
        return (self.checkpoints or 1) * self.checkpoint + self.models * self.model + samples


def disk_needs(fit: Fit) -> Disk:
    assert fit.training
    needs = fit.training.needs
    settings = fit.settings
    trainer = fit.settings.trainer
    steps = trainer.total_training_steps
    samples = settings.data.train_batch_size * settings.actor_rollout_ref.rollout.n
    tokens = samples * (settings.data.max_prompt_length + settings.data.max_response_length)
    return Disk(
        checkpoint=12 * sum(needs.models[role].memory.shape.parameters.trained for role in needs.trained_roles),
        checkpoints=_most_checkpoints(trainer),
        model=needs.models["actor"].memory.activations.width * needs.policy.parameters.total,
        models=2 if settings.keeps_best else 1,
        samples_a_step=_SAMPLE_BYTES_A_TOKEN * tokens if trainer.rollout_data_dir else 0,
        steps=steps,
    )


def _most_checkpoints(trainer: TrainerSettings) -> int | None:
    """Counts the checkpoint being written too, since an old one is deleted only once the new one is complete."""
    if trainer.save_freq < 1:
        return 2 if trainer.autosave_minutes else 1  # a signal saves one in any case
    regular = []
    if trainer.total_training_steps:
        regular.append(-(-trainer.total_training_steps // trainer.save_freq))
    if trainer.checkpoints_kept:
        regular.append(trainer.checkpoints_kept + 1)
    if not regular:
        return None
    return min(regular) + (1 if trainer.autosave_minutes else 0)
