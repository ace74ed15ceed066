"""Loads the user's plugins on the driver, and sees to it that their functions reach every worker."""

import sys
from pathlib import Path

from ray import cloudpickle

from rlcore.algorithms.advantages import ESTIMATORS
from rlcore.algorithms.policy_losses import POLICY_LOSSES
from rlcore.errors import UserError
from rlcore.rewards.registered import REWARDS, load_plugins
from rlcore.settings import names
from rlcore.settings.schema import Settings


def open_plugins(settings: Settings) -> None:
    """A plugin and the modules beside it travel inside each call, so no other node needs their files."""
    earlier = set(sys.modules)
    for plugin in load_plugins(settings.trainer.plugins):
        cloudpickle.register_pickle_by_value(plugin)
        folder = Path(plugin.__file__ or "").parent
        for name in sys.modules.keys() - earlier:
            file = Path(getattr(sys.modules[name], "__file__", None) or "/")
            beside = file in (folder / f"{name}.py", folder / name / "__init__.py")
            if beside and name != "rlcore" and "site-packages" not in file.parts:
                cloudpickle.register_pickle_by_value(sys.modules[name])
    if faults := list(names.unknown_names(settings, ESTIMATORS, POLICY_LOSSES, [*names.REWARDS, *REWARDS])):
        raise UserError("\n".join(faults))
    name = settings.actor_rollout_ref.actor.policy_loss.loss_mode
    try:
        cloudpickle.dumps(POLICY_LOSSES[name])
    except Exception as error:  # an object's own way to be pickled can raise anything
        raise UserError(
            f"The policy loss {name} cannot be sent to the workers: {error}.\n"
            "It uses a global such as an open file or a lock. Make that inside the function."
        ) from error
