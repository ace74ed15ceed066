"""Turns a command line's recipe and overrides into settings, with Hydra."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from rlcore.errors import UserError, exit_on_user_error, first_line
from rlcore.patching import replaced_attribute
from rlcore.paths import absolute
from rlcore.settings.compose import recipe_names
from rlcore.settings.dialects import Dialect
from rlcore.settings.limits import MOST_NESTING, check_tree_size
from rlcore.settings.overrides import (
    RECIPES,
    force_overrides,
    is_override,
    overridden_keys,
    override_values,
    redacted_argument,
    register_schema,
)
from rlcore.settings.parse import Launch, parse_launch
from rlcore.settings.secrets import redacted_value, remember_secrets_in

_ORIGINAL_TO_YAML = OmegaConf.to_yaml
# The run folder is the record of a run, so Hydra keeps none of its own.
_QUIET_HYDRA = [
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
]


class _Recipes(SearchPathPlugin):
    """Lets a YAML file under `--config-path` start from a built-in recipe."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("rlcore", f"file://{RECIPES}")


def run_command(
    command: Callable[[Launch], object], recipe: str = "ppo_trainer", dialect: Dialect | None = None
) -> None:
    """Calls `command` with the launch that `sys.argv` describes, or with each of them under `--multirun`."""

    @hydra.main(str(RECIPES), recipe, version_base="1.3")
    def compose(config: DictConfig) -> None:
        with exit_on_user_error():  # before Hydra sees the error, and prints every argument with it
            # Reading the overrides one by one would resolve each ${...}, also where a placeholder is allowed.
            overrides = _to_tree(HydraConfig.get().overrides)["task"]
            launch = parse_launch(_to_tree(config), overridden_keys(overrides), dialect or Dialect())
            # Hydra has read the arguments by now, and wandb would upload them as they stand in sys.argv.
            sys.argv[1:] = [*flags, *map(redacted_argument, given.overrides)]
            with replaced_attribute(OmegaConf, "to_yaml", _ORIGINAL_TO_YAML):  # the user's own code gets the real one
                command(launch)

    register_schema()
    Plugins.instance().register(_Recipes)
    # verl's YAML files add its own folder to the search path, for the `ppo_trainer` that is built in here.
    warnings.filterwarnings("ignore", "provider=hydra.searchpath.*verl.*is not available")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, where it would print and exit 1
    with exit_on_error_or_interrupt():
        _refuse_torchrun()
        given, unknown = get_args_parser().parse_known_intermixed_args()
        if unknown:
            flag = unknown[0].partition("=")[0]
            raise UserError(f"{flag} is not a flag. Write a setting as key=value. --hydra-help lists the flags.")
        flags = [argument for argument in sys.argv[1:] if argument not in (*given.overrides, "--resolve")]
        if given.resolve and not (given.cfg or given.help):
            raise UserError("--resolve goes with --cfg job, which prints the settings.")
        if given.config_path:
            # Hydra would resolve the path against this file's folder. In a verl launch, `config` means verl's own.
            config_path = RECIPES if given.config_path == "config" else absolute(given.config_path)
            flags.append(f"--config-path={config_path}")
        sys.argv[1:] = [*_QUIET_HYDRA, *force_overrides(given.overrides), *flags]
        try:
            # Hydra has no option to hide secrets. Every config that it prints or saves goes through this one function.
            with replaced_attribute(OmegaConf, "to_yaml", partial(_redacted_yaml, resolve_all=given.resolve)):
                compose()
        except MissingConfigException as error:
            recipes = recipe_names()
            message = f"{first_line(error)}\nThe built-in recipes are {recipes}. For your own, add --config-dir FOLDER."
            if "megatron" in first_line(error):
                message += " There is no Megatron trainer: training is by FSDP2."
            raise UserError(message) from error
        except (HydraException, OmegaConfBaseException, YAMLError) as error:
            raise UserError(str(error).partition("\n\n")[0][:2000]) from error
        except RecursionError as error:
            raise UserError(f"The settings are nested over {MOST_NESTING} levels deep, which is the limit.") from error


def inference_parser(command: str, usage: str, description: str | None) -> argparse.ArgumentParser:
    """The arguments that `trainer.evaluate` and `trainer.generate` share."""
    parser = argparse.ArgumentParser(
        prog=f"python -m trainer.{command}",
        usage=f"%(prog)s {usage} [--n K] [key=value ...]",
        description=description,
        epilog="docs/evaluation.md has the keys that matter here. Add trainer.dry_run=true to see a plan.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "arguments",
        nargs="*",
        metavar="MODEL DATA...",
        help="a hub name, a model folder, a checkpoint or a run folder; then data files or hub names; then settings",
    )
    parser.add_argument("--n", type=int, metavar="K", help="answers per prompt: one is greedy, and more are sampled")
    parser.add_argument("--overwrite", action="store_true", help="start again, whatever the output holds")
    return parser


def split_arguments(arguments: list[str]) -> tuple[list[str], dict[str, object]]:
    """Separates the paths from the `key=value` settings."""
    paths = [argument for argument in arguments if not is_override(argument)]
    return paths, override_values(filter(is_override, arguments))


@contextmanager
def exit_on_error_or_interrupt() -> Iterator[None]:
    with exit_on_user_error():
        try:
            yield
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            sys.exit(130)


def _refuse_torchrun() -> None:
    """verl starts its SFT with torchrun. Here each of those processes would start a whole run."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError(
            "This command starts its own workers, so run it with python -m, and not with torchrun. "
            f"To use {os.environ.get('LOCAL_WORLD_SIZE')} GPUs, set trainer.n_gpus_per_node to that."
        )


def _to_tree(config: Any) -> dict[Any, Any]:
    """Converts a config to plain dicts and lists, with every `${...}` still in place."""
    tree = OmegaConf.to_container(config)
    assert isinstance(tree, dict)
    return tree


def _redacted_yaml(config: Any, *, resolve_all: bool, resolve: bool = False, sort_keys: bool = False) -> str:
    """Takes the place of `OmegaConf.to_yaml` for `--cfg`, `--help`, `--info` and the multirun.yaml of a sweep.

    `resolve_all` does the work of `--resolve`, so that it is still known which values come from the environment.
    """
    root = _to_tree(config._get_root())  # under --package, `config` is only a part
    check_tree_size(root)
    remember_secrets_in(root)
    tree = OmegaConf.to_container(config, resolve=resolve or resolve_all)
    return _ORIGINAL_TO_YAML(redacted_value(config._get_full_key(None), tree), sort_keys=sort_keys)
