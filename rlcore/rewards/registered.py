"""The rewards that plugins have registered in this process, by name."""

import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from rlcore.rewards.built_in.layout import LAYOUT_PARTS
from rlcore.settings import names
from rlcore.user_code import load_module
from rlcore.user_code.folders import has_unique_name

REWARDS: dict[str, Callable[..., Any]] = {}
RESERVED_NAMES = (*names.REWARDS, *LAYOUT_PARTS, "accuracy", "acc", "reward_model")


def load_plugins(locations: Iterable[str]) -> list[ModuleType]:
    """Runs the plugins. Returns them, and the modules beside them that had to be imported under another name."""
    earlier = set(sys.modules)
    plugins = [load_module(location, "plugin", "trainer.plugins") for location in locations]
    renamed = [sys.modules[name] for name in sorted(sys.modules.keys() - earlier) if has_unique_name(name)]
    return plugins + [module for module in renamed if module not in plugins]
