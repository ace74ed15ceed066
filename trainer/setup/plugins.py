"""Loads the user's plugins on the driver, and makes sure that their functions can be sent to the workers."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray import cloudpickle

from rlcore.algorithms.advantages import ESTIMATORS
from rlcore.algorithms.policy_losses import POLICY_LOSSES
from rlcore.errors import UserError
from rlcore.rewards.registered import REWARDS, load_plugins
from rlcore.settings import names
from rlcore.settings.schema import Settings


def open_plugins(settings: Settings) -> None:
    """Imports and checks the plugins.

    They and their sibling modules are pickled by value, so other nodes need no files.
    """
    earlier = set(sys.modules)
    for plugin in load_plugins(settings.trainer.plugins):
        cloudpickle.register_pickle_by_value(plugin)
        for name in sys.modules.keys() - earlier:
            if _is_beside(name, Path(plugin.__file__ or "").parent):
                cloudpickle.register_pickle_by_value(sys.modules[name])
    errors = list(names.unknown_names(settings, ESTIMATORS, POLICY_LOSSES, [*names.REWARDS, *REWARDS]))
    if errors:
        raise UserError("\n".join(errors))
    algorithm = settings.algorithm
    policy_loss = settings.actor_rollout_ref.actor.policy_loss
    name = algorithm.adv_estimator
    if name not in names.ESTIMATORS:
        _check_call(name, ESTIMATORS[name].estimate, "rollouts", "estimator_kwargs", algorithm.estimator_kwargs)
    name = policy_loss.loss_mode
    if name not in names.POLICY_LOSSES:
        _check_call(name, POLICY_LOSSES[name].compute, "inputs", "loss_kwargs", policy_loss.loss_kwargs)
    try:
        cloudpickle.dumps(POLICY_LOSSES[name])
    except Exception as error:  # an object's own way to be pickled can raise anything
        raise UserError(
            f"The policy loss {name} cannot be sent to the workers: {error}.\n"
            "It uses a global such as an open file or a lock. Make that inside the function."
        ) from error


def _is_beside(name: str, folder: Path) -> bool:
    """Whether the module was imported from `folder`. A package may have no `__init__.py`."""
    module = getattr(sys.modules[name], "__dict__", {})
    place = folder.joinpath(*name.split("."))
    found = module.get("__file__") == f"{place}.py" or str(place) in (module.get("__path__") or ())
    return found and name.partition(".")[0] != "rlcore" and "site-packages" not in folder.parts[-1:]


def _check_call(name: str, function: Callable[..., Any], first: str, key: str, options: dict[str, Any]) -> None:
    try:
        inspect.signature(function).bind(first, "settings", **options)
    except TypeError as error:
        raise UserError(
            f"The plugin {name} cannot be called as f({', '.join([first, 'settings', *options])}): {error}.\n"
            f"Correct the function, or {key}."
        ) from error
