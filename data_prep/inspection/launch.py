"""Reads the trainer's settings from a command line, as the trainer does."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlcore.settings.compose import compose_recipe, merge_trees
from rlcore.settings.keys import nest_keys
from rlcore.settings.overrides import overridden_keys
from rlcore.settings.parse import parse_launch
from rlcore.settings.schema import Settings


def read_settings(recipe: str, overrides: Sequence[str], flags: Mapping[str, Any]) -> Settings:
    """Composes a recipe with `overrides`. `flags` maps keys to values that win over both, unless they are None."""
    given = {key: value for key, value in flags.items() if value is not None}
    tree = merge_trees(compose_recipe(recipe, overrides), nest_keys(given))
    return parse_launch(tree, [*overridden_keys(overrides), *given]).settings
