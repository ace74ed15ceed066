"""How strong the pull towards the reference is, step by step."""

from torch import Tensor

from rlcore.algorithms.kl import kl_estimate
from rlcore.batching.batch import Batch
from rlcore.settings.schema.algorithm import AlgorithmSettings
from rlcore.settings.schema.roles import ActorSettings
from rlcore.types import Metrics


def kl_loss_coefficient(actor: ActorSettings, step: int, total_steps: int) -> float:
    final = actor.kl_loss_coef if actor.kl_loss_final_coef is None else actor.kl_loss_final_coef
    return _linear(actor.kl_loss_coef, final, step, total_steps) if actor.use_kl_loss else 0.0


class KLPenalty:
    """The KL term of the reward. `coefficient` is the one thing that it keeps from step to step."""

    def __init__(self, settings: AlgorithmSettings, total_steps: int) -> None:
        self._form, self._control, self._total_steps = settings.kl_penalty, settings.kl_ctrl, total_steps
        self.coefficient = settings.kl_ctrl.kl_coef

    def __call__(self, batch: Batch, logprobs: Tensor, step: int) -> tuple[Tensor, Metrics]:
        """`logprobs` and the result are [response tokens]. The batch has `ref_logprobs`."""
        control, lengths = self._control, batch.per_episode_sum(batch.loss_mask.long())
        if control.type == "linear":
            self.coefficient = _linear(control.kl_coef, control.final_kl_coef, step, self._total_steps)
        kl = kl_estimate(logprobs, batch.columns["ref_logprobs"], self._form).double() * batch.loss_mask
        coefficient, mean = self.coefficient, float((batch.per_episode_sum(kl) / lengths.clamp(min=1)).mean())
        if control.type == "adaptive":
            error = min(max(mean / control.target_kl - 1, -0.2), 0.2)
            # A step of over five horizons would turn the penalty into a bonus.
            self.coefficient *= max(1 + error * batch.episode_count / control.horizon, 0.1)
        return coefficient * kl, {"actor/reward_kl_penalty": mean, "actor/reward_kl_penalty_coeff": coefficient}


def _linear(first: float, last: float, step: int, total_steps: int) -> float:
    """`step` counts from 1."""
    return first + (last - first) * (step - 1) / max(total_steps - 1, 1)
