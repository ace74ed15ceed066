"""The public decorators with which a file in `trainer.plugins` registers an estimator, a policy loss or a reward."""

from collections.abc import Callable, Collection, MutableMapping
from typing import Any, TypeVar

from rlcore.algorithms.advantages import ESTIMATORS, Estimator
from rlcore.algorithms.policy_losses import POLICY_LOSSES, PolicyInputs, PolicyLoss, PolicyOutputs
from rlcore.algorithms.rollouts import Rollouts
from rlcore.rewards.registered import RESERVED_NAMES, REWARDS
from rlcore.settings import names

__all__ = ["PolicyInputs", "PolicyOutputs", "Rollouts", "estimator", "policy_loss", "reward"]

Function = TypeVar("Function", bound=Callable[..., Any])


def estimator(name: str, *, greedy: bool = False) -> Callable[[Function], Function]:
    """Registers `f(rollouts, settings)`, which returns advantages of shape [episodes] or [tokens].

    With `greedy`, each prompt also gets a greedy response, whose reward is in `rollouts.greedy_rewards`.
    """
    taken = [*names.ESTIMATORS, "grpo_vectorized", "rloo_vectorized"]
    return _register(ESTIMATORS, name, taken, lambda function: Estimator(function, greedy))


def policy_loss(name: str) -> Callable[[Function], Function]:
    """Registers `f(inputs, settings)`, which returns a loss for each token [tokens], or `PolicyOutputs`."""
    taken = names.POLICY_LOSSES
    return _register(POLICY_LOSSES, name, taken, lambda function: PolicyLoss(function, needs_advantage=False))


def reward(name: str) -> Callable[[Function], Function]:
    """Registers `f(data_source, solution_str, ground_truth, extra_info)`.

    The function returns a number, or a dict with the key `score`.
    """
    return _register(REWARDS, name, RESERVED_NAMES, lambda function: function)


def _register(
    table: MutableMapping[str, Any], name: str, built_in: Collection[str], entry: Callable[[Any], Any]
) -> Callable[[Function], Function]:
    if not isinstance(name, str):
        raise TypeError('the decorator takes a name, as in @estimator("mine")')
    if name in built_in:
        raise ValueError(f"{name!r} is built in. Choose another name")

    def add(function: Function) -> Function:
        table[name] = entry(function)
        return function

    return add
