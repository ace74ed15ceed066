"""Importance weights, for the gap between the engine that sampled and the trainer that scores."""

from torch import Tensor

from rlcore.batch import Batch
from rlcore.settings.schema.algorithm import CorrectionSettings
from rlcore.types import Metrics


def importance_weights(batch: Batch, settings: CorrectionSettings) -> tuple[Tensor, Metrics]:
    """[response tokens], from the columns `old_logprobs` and `sampler_logprobs`."""
    trained, by_sequence = batch.loss_mask, settings.rollout_is == "sequence"
    log_ratio = (batch.columns["old_logprobs"] - batch.columns["sampler_logprobs"]) * trained
    if by_sequence:
        log_ratio, trained = batch.per_row_sum(log_ratio), batch.per_row_sum(trained.long()) > 0
    ratio = log_ratio.clamp(-20, 20).exp()
    weights = ratio.clamp(max=settings.rollout_is_threshold)
    counted = weights[trained]
    figures = {
        "mean": counted.mean(),
        "ratio_fraction_high": (ratio[trained] > counted).float().mean(),
        "eff_sample_size": counted.mean().square() / counted.square().mean(),
    }
    if settings.rollout_is_batch_normalize and len(counted):
        weights = weights / counted.mean()
    metrics = {f"rollout_corr/rollout_is_{name}": float(value) for name, value in figures.items() if len(counted)}
    return batch.per_token(weights) if by_sequence else weights, metrics
