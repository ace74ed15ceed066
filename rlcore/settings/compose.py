"""Builds a tree of settings from a recipe and overrides, for callers that Hydra's command line does not serve."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from rlcore.errors import UserError, first_line
from rlcore.paths import absolute
from rlcore.settings.overrides import RECIPES, force_overrides, register_schema


def compose_recipe(recipe: str, overrides: Sequence[str] = ()) -> dict[Any, Any]:
    """`recipe` is a built-in recipe's name, or the path of a YAML file. Each `${...}` is left in place."""
    is_file = Path(recipe).suffix in (".yaml", ".yml") and absolute(recipe).is_file()
    folder = absolute(recipe).parent if is_file else RECIPES
    search_path = [f"hydra.searchpath=['file://{RECIPES}']"] if is_file else []
    try:
        with _own_hydra(), initialize_config_dir(str(folder), version_base="1.3"):
            register_schema()
            config = compose(Path(recipe).name, [*force_overrides(list(overrides)), *search_path])
    except MissingConfigException as error:
        raise UserError(f"{first_line(error)}\nThe built-in recipes are {recipe_names()}.") from error
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise UserError(str(error).partition("\n\n")[0][:2000]) from error
    tree = OmegaConf.to_container(config)
    assert isinstance(tree, dict)
    return tree


def recipe_names() -> str:
    return ", ".join(sorted(path.stem for path in RECIPES.glob("*.yaml")))


def merge_trees(*trees: dict[Any, Any]) -> dict[Any, Any]:
    """Merges nested dicts. A later value replaces an earlier one."""
    merged: dict[Any, Any] = {}
    for tree in trees:
        for name, value in tree.items():
            are_sections = isinstance(value, dict) and isinstance(merged.get(name), dict)
            merged[name] = merge_trees(merged[name], value) if are_sections else deepcopy(value)
    return merged


def literal(value: Any) -> Any:
    """Escapes each `${` in a value's strings, so that they are taken as they are."""
    if isinstance(value, dict):
        return {name: literal(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return [literal(entry) for entry in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Hides the caller's Hydra, if its program is a Hydra application too."""
    shared = GlobalHydra.instance()
    callers = shared.hydra
    shared.clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = callers
