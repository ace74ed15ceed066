"""The coefficients of the KL loss and of the KL penalty in the reward, and how they change over a run."""

from torch import Tensor

from rlcore.algorithms.kl import kl_estimate
from rlcore.batching.batch import Batch
from rlcore.settings.schema.algorithm import AlgorithmSettings
from rlcore.settings.schema.roles import ActorSettings
from rlcore.types import Metrics


def kl_loss_coefficient(actor: ActorSettings, step: int, total_steps: int) -> float:
    """Returns the weight of the KL loss at `step`, which counts from 1."""
    if not actor.use_kl_loss:
        return 0.0
    final = actor.kl_loss_coef if actor.kl_loss_final_coef is None else actor.kl_loss_final_coef
    return _linear(actor.kl_loss_coef, final, step, total_steps)


class KLPenalty:
    """Computes the KL penalty that is subtracted from the reward. Its only state across steps is `coefficient`."""

    def __init__(self, settings: AlgorithmSettings, total_steps: int) -> None:
        self._form = settings.kl_penalty
        self._control = settings.kl_ctrl
        self._total_steps = total_steps
        self.coefficient = settings.kl_ctrl.kl_coef

    def __call__(self, batch: Batch, logprobs: Tensor, step: int) -> tuple[Tensor, Metrics]:
        """Returns each token's penalty and the metrics, and updates the coefficient.

        `logprobs` and the penalty are [response tokens]. The batch must have the column `ref_logprobs`.
        """
        control = self._control
        trained_tokens = batch.per_episode_sum(batch.loss_mask.long())
        if control.type == "linear":
            self.coefficient = _linear(control.kl_coef, control.final_kl_coef, step, self._total_steps)
        kl = kl_estimate(logprobs, batch.columns["ref_logprobs"], self._form).double() * batch.loss_mask
        mean_kl = float((batch.per_episode_sum(kl) / trained_tokens.clamp(min=1)).mean())
        coefficient = self.coefficient  # an adaptive update only applies from the next step
        if control.type == "adaptive":
            error = min(max(mean_kl / control.target_kl - 1, -0.2), 0.2)
            # Without the lower bound, a step of more than 5 * horizon episodes could make the coefficient negative.
            self.coefficient *= max(1 + error * batch.episode_count / control.horizon, 0.1)
        return coefficient * kl, {"actor/reward_kl_penalty": mean_kl, "actor/reward_kl_penalty_coeff": coefficient}


def _linear(first: float, last: float, step: int, total_steps: int) -> float:
    """Interpolates linearly from `first` at step 1 to `last` at the final step."""
    return first + (last - first) * (step - 1) / max(total_steps - 1, 1)
