"""Reads the trainer's settings from a command line, as the trainer does."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf

from rlcore.errors import UserError, first_line
from rlcore.settings.overrides import force_overrides
from rlcore.settings.parse import defaults, parse_launch
from rlcore.settings.schema import Settings

RECIPES = Path(__file__).resolve().parent.parent / "config"
_SETTING = re.compile(r"\+*\w+(\.[\w-]+)+=|~\w+\.[\w.]+(=|$)")


def is_setting(argument: str) -> bool:
    """A path can hold `=` too, as in `day=1/part.parquet`."""
    return bool(_SETTING.match(argument))


def read_settings(recipe: str, overrides: Sequence[str], flags: Mapping[str, Any]) -> Settings:
    """`flags` has values by their keys. Those that are not None count over the rest."""
    ConfigStore.instance().store("schema", defaults())
    try:
        with initialize_config_dir(str(RECIPES), version_base="1.3"):
            config = compose(recipe, force_overrides(list(overrides)))
    except HydraException as error:
        raise UserError(first_line(error)) from error
    keys = [text.lstrip("+").partition("=")[0] for text in overrides]
    for key, value in flags.items():
        if value is not None:
            OmegaConf.update(config, key, value, merge=False, force_add=True)
            keys.append(key)
    given = OmegaConf.to_container(config)
    assert isinstance(given, dict)
    return parse_launch(given, keys).settings
