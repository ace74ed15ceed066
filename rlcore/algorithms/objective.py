"""The actor's whole loss: policy loss, entropy bonus and KL loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from rlcore.algorithms.kl import kl_estimate
from rlcore.algorithms.policy_losses import POLICY_LOSSES, PolicyInputs
from rlcore.settings.schema import ActorSettings


@dataclass(frozen=True)
class Scores:
    """What a policy says of each response token, in float32."""

    logprobs: Tensor  # [tokens]
    entropy: Tensor  # [tokens]


# From one micro-batch's scores and columns to its share of the mini-batch's loss and metrics, all scalars.
Objective = Callable[[Scores, Mapping[str, Tensor]], tuple[Tensor, dict[str, Tensor]]]


def actor_objective(
    scores: Scores, columns: Mapping[str, Tensor], settings: ActorSettings
) -> tuple[Tensor, dict[str, Tensor]]:
    """`columns`, each [tokens], has `advantages`, `sampler_logprobs` and two sets of weights:
    `loss_weights` for the loss and `mean_weights` for a mean over the trained tokens.

    It has `ref_logprobs` with a KL loss, and `old_logprobs` unless this is the step's only update.
    """
    old_logprobs = columns.get("old_logprobs", scores.logprobs.detach())
    inputs = PolicyInputs(scores.logprobs, old_logprobs, columns["advantages"])
    policy = POLICY_LOSSES[settings.policy_loss.loss_mode](inputs, settings)

    def aggregate(values: Tensor) -> Tensor:
        return (values * columns["loss_weights"]).sum()

    means = {f"actor/{name}": values for name, values in policy.metrics.items()}
    means["training/rollout_probs_diff_mean"] = (old_logprobs.exp() - columns["sampler_logprobs"].exp()).abs()
    metrics = {name: (values * columns["mean_weights"]).sum() for name, values in means.items()}

    loss = metrics["actor/pg_loss"] = aggregate(policy.loss)
    metrics["actor/entropy"] = aggregate(scores.entropy)
    if settings.entropy_coeff:
        loss = loss - settings.entropy_coeff * metrics["actor/entropy"]
    if settings.uses_reference:
        kl = kl_estimate(scores.logprobs, columns["ref_logprobs"], settings.kl_loss_type)
        metrics["actor/kl_loss"] = aggregate(kl)
        loss = loss + settings.kl_loss_coef * metrics["actor/kl_loss"]
    return loss, metrics
