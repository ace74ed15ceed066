"""The rewards that plugins have registered in this process, by name."""

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from rlcore.rewards.layout import LAYOUT_PARTS
from rlcore.settings import names
from rlcore.user_code import load_module

REWARDS: dict[str, Callable[..., Any]] = {}
RESERVED_NAMES = (*names.REWARDS, *LAYOUT_PARTS, "accuracy", "acc", "reward_model")


def load_plugins(locations: Iterable[str]) -> list[ModuleType]:
    return [load_module(location, "plugin", "trainer.plugins") for location in locations]
