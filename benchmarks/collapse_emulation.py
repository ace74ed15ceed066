"""A plugin for `collapse_study.py`: two things that another trainer does and rlcore does not. It needs one worker."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer

from rlcore.algorithms.policy_losses import vanilla
from rlcore.plugins import PolicyInputs, policy_loss

REPORTED_RATE = 5e-6


@policy_loss("emulated")
def emulated(inputs: PolicyInputs, settings: Any, bfloat16_weights: bool, sequences_a_card: int = 0) -> Tensor:
    """[tokens]. With `sequences_a_card`, each card's tokens weigh as much in all, however many they are."""
    if bfloat16_weights:
        _round_steps()
    loss = vanilla(inputs, settings).loss
    if not sequences_a_card:
        return loss
    _, cards, tokens = (inputs._episodes // sequences_a_card).unique(return_inverse=True, return_counts=True)
    return loss * len(loss) / (len(tokens) * tokens[cards])


def _round_steps() -> None:
    """A small model needs a far higher rate than the reported one, at which nothing would round away.

    So a step stands for many equal ones at the reported rate, each rounded as a bfloat16 weight would round it.
    """
    if hasattr(sys, "rounds_steps"):  # this file travels with each call, so its own globals do not last
        return
    sys.rounds_steps = True  # type: ignore[attr-defined]
    before: list[Tensor] = []

    def weights(adam: Any) -> list[Tensor]:
        return [parameter.detach().to_local() for parameter in adam.param_groups[0]["params"]]

    def remember(adam: Any, *_: Any) -> None:
        before[:] = [weight.clone() for weight in weights(adam)]

    def round_away(adam: Any, *_: Any) -> None:
        many = adam.param_groups[0]["lr"] / REPORTED_RATE
        for new, old in zip(weights(adam), before, strict=True):
            stored = old.to(torch.bfloat16).float()
            new.copy_(old + many * ((stored + (new - old) / many).to(torch.bfloat16).float() - stored))

    optimizer.register_optimizer_step_pre_hook(remember)
    optimizer.register_optimizer_step_post_hook(round_away)
