"""Stops a run whose steps no longer change the model, which would otherwise end as if it had trained."""

import math

from rlcore.algorithms.rejection import has_rejected_all
from rlcore.errors import RunStopped
from rlcore.settings.verl_keys import ACTOR
from rlcore.types import Metrics

MOST_STALLED_STEPS = 20


class Stalled(RunStopped):
    """Saves a checkpoint and stops the run, because its steps no longer change the model."""


class StallGuard:
    def __init__(self) -> None:
        self._stalled_steps = 0

    def check(self, step: int, metrics: Metrics) -> Stalled | None:
        cause = _cause_of_stall(metrics)
        self._stalled_steps = self._stalled_steps + 1 if cause else 0
        if self._stalled_steps < MOST_STALLED_STEPS:
            return None
        return Stalled(f"the {MOST_STALLED_STEPS} steps up to step {step} have taught the model nothing. {cause}")


def _cause_of_stall(metrics: Metrics) -> str | None:
    if not math.isfinite(metrics.get("train/grad_norm", 0)):
        return "No gradient was finite, so every update was skipped. Lower optim.lr, or set engine.dtype=float32."
    if metrics.get("reward/unscored_share") == 1:
        return "Every reward function returned None for every sample. Check what they return."
    if not math.isfinite(metrics.get("actor/grad_norm", 0)):
        return (
            "No gradient was finite, so every update was skipped. Look for huge rewards or coefficients, or set "
            f"{ACTOR}.fsdp_config.dtype=float32."
        )
    if metrics.get("training/masked_share") == 1:
        return (
            "Every sample was truncated and masked. "
            "Raise data.max_response_length, or set algorithm.cut_off.mask=false."
        )
    if has_rejected_all(metrics):
        return "Every token was rejected. Widen algorithm.rollout_correction.rollout_rs_threshold."
    return None
