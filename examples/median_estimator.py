"""An estimator of your own: trainer.plugins=examples/median_estimator.py algorithm.adv_estimator=median"""

from typing import Any

from torch import Tensor

from rlcore.plugins import Rollouts, estimator


@estimator("median")
def median(rollouts: Rollouts, settings: Any) -> Tensor:
    """Each reward less its group's median, which one wild reward does not move. Returns [responses]."""
    return rollouts.by_group(lambda rewards: rewards - rewards.quantile(0.5), rollouts.rewards)
