"""A loss of your own: trainer.plugins=examples/quadratic_loss.py

Choose it with actor_rollout_ref.actor.policy_loss.loss_mode=quadratic, and tune it with ...loss_kwargs.width=0.3.
"""

from typing import Any

from rlcore.plugins import PolicyInputs, PolicyOutputs, policy_loss


@policy_loss("quadratic")
def quadratic(inputs: PolicyInputs, settings: Any, width: float = 0.2) -> PolicyOutputs:
    """In the place of a clip, a spring pulls each token's ratio back to within `width` of 1."""
    ratio = inputs.log_ratio.exp()
    spring = inputs.advantages.abs() * (ratio - 1).square() / (2 * width)
    return PolicyOutputs(spring - inputs.advantages * ratio, {"beyond_width": (ratio - 1).abs() > width})
