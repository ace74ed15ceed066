"""Checks at each step that the engine's log-probs match the trainer's, so that both hold the same policy."""

import math

import torch

from rlcore.algorithms.objective import GAP_METRIC, sampler_gaps
from rlcore.batching.batch import Batch
from rlcore.errors import RunStopped
from rlcore.settings.schema.roles import WorkerSettings
from rlcore.settings.verl_keys import ROLLOUT
from rlcore.types import Metrics

PROBE_METRIC = "pipeline/probe_logprobs_diff_mean"
# Limits on the mean log-prob gap: far above rounding error, and far below what different weights give.
_FLOAT32_LIMIT = 0.01
_BFLOAT16_LIMIT = 0.3


def probe_gaps(probe: Batch, logprobs: torch.Tensor) -> Metrics:
    """Returns the mean gaps between the engine's log-probs in `probe` and the trainer's `logprobs` [tokens]."""
    gaps_by_metric = sampler_gaps(logprobs, probe.columns["sampler_logprobs"])
    return {name: float(gaps.mean()) for name, gaps in gaps_by_metric.items()}


class Disagreement(RunStopped):
    """Stops the run because the engine's log-probs are too far from the trainer's."""

    def __init__(self, step: int, evidence: str) -> None:
        super().__init__(f"at step {step}, {evidence}")
        self.step = step
        self.evidence = evidence


class AgreementGuard:
    def __init__(self, settings: WorkerSettings) -> None:
        self._rollout = settings.rollout
        self._has_agreed = False
        float32 = settings.rollout.dtype == settings.actor.fsdp_config.dtype == "float32"
        self._limit = settings.rollout.max_logprob_gap or (_FLOAT32_LIMIT if float32 else _BFLOAT16_LIMIT)

    def check(self, step: int, metrics: Metrics) -> None:
        """Raises `Disagreement` if the log-prob gap in `metrics` is over the limit.

        The metrics must be from before the step changes the actor. They have no gap if no token was trained on.
        """
        if (gap := metrics.get(GAP_METRIC)) is None:
            return
        if gap <= self._limit:
            self._has_agreed = True
            return
        raise Disagreement(
            step,
            f"the engine's log-probs differ from the trainer's by {gap:.3g} on average. Rounding "
            f"explains no more than {self._limit:g}, so the samples are not the policy's.\n{self._likely_cause(gap)}\n"
            f"{ROLLOUT}.max_logprob_gap sets the limit.",
        )

    def _likely_cause(self, gap: float) -> str:
        name = self._rollout.name
        hint = "" if name == "native" else f" To tell, try {ROLLOUT}.name=native."
        if not math.isfinite(gap):
            return "One side gave a number that is not finite: the weights have diverged, or a type overflows."
        if self._has_agreed:
            return (
                f"They agreed at first, so new weights are likely not reaching {name}, or it kept an old cache.{hint}"
            )
        return (
            f"They never agreed, so {name} likely computes this model in another way, or placed its weights wrongly. "
            f"Look at override_config, engine_kwargs and tensor_model_parallel_size.{hint}"
        )
