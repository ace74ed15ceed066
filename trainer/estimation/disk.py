"""The disk space that a run takes. All sizes are in bytes."""

from dataclasses import dataclass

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
    needs, settings, trainer = fit.training.needs, fit.settings, fit.settings.trainer
    steps = trainer.total_training_steps
    counts = [1] if trainer.save_freq < 1 else []  # a signal saves one in any case
    if trainer.save_freq > 0 and steps:
        counts.append(-(-steps // trainer.save_freq))
    if trainer.checkpoints_kept:
        counts.append(trainer.checkpoints_kept + 1)  # an old one goes only once the new one is whole
    keeps_best = bool(trainer.save_best and trainer.test_freq > 0 and settings.data.val_files)
    samples = settings.data.train_batch_size * settings.actor_rollout_ref.rollout.n
    tokens = samples * (settings.data.max_prompt_length + settings.data.max_response_length)
    return Disk(
        checkpoint=12 * sum(needs.models[role].memory.shape.parameters.trained for role in needs.trained_roles),
        checkpoints=min(counts, default=None),
        model=needs.models["actor"].memory.activations.width * needs.policy.parameters.total,
        models=2 if keeps_best else 1,
        samples_a_step=_SAMPLE_BYTES_A_TOKEN * tokens if trainer.rollout_data_dir else 0,
        steps=steps,
    )
