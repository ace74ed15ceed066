"""Reads the trainer's settings from a command line, as the trainer does."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf

from rlcore.errors import UserError, first_line
from rlcore.settings.overrides import RECIPES, force_overrides, overridden_keys, register_schema
from rlcore.settings.parse import parse_launch
from rlcore.settings.schema import Settings

_SETTING = re.compile(r"\+*\w+(\.[\w-]+)+=|~\w+\.[\w.]+(=|$)")


def is_setting(argument: str) -> bool:
    """Returns whether an argument is an override and not a path, which can hold `=` too: `day=1/part.parquet`."""
    return bool(_SETTING.match(argument))


def read_settings(recipe: str, overrides: Sequence[str], flags: Mapping[str, Any]) -> Settings:
    """Composes a recipe with `overrides`. `flags` maps keys to values that win over both, unless they are None."""
    register_schema()
    try:
        with initialize_config_dir(str(RECIPES), version_base="1.3"):
            config = compose(recipe, force_overrides(list(overrides)))
    except HydraException as error:
        raise UserError(first_line(error)) from error
    keys = overridden_keys(overrides)
    for key, value in flags.items():
        if value is not None:
            OmegaConf.update(config, key, value, merge=False, force_add=True)
            keys.append(key)
    given = OmegaConf.to_container(config)
    assert isinstance(given, dict)
    return parse_launch(given, keys).settings
