"""Turns a command line's recipe and overrides into settings, with Hydra."""

import os
import sys
import warnings
from collections.abc import Callable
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
from rlcore.settings.limits import MOST_NESTING, check_tree_size
from rlcore.settings.overrides import RECIPES, force_overrides, overridden_keys, redacted_argument, register_schema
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


def run_command(command: Callable[[Launch], None]) -> None:
    """Calls `command` with the launch that `sys.argv` describes, or with each of them under `--multirun`."""

    @hydra.main(str(RECIPES), "ppo_trainer", version_base="1.3")
    def compose(config: DictConfig) -> None:
        with exit_on_user_error():  # before Hydra sees the error, and prints every argument with it
            # Reading the overrides one by one would resolve each ${...}, also where a placeholder is allowed.
            overrides = _to_tree(HydraConfig.get().overrides)["task"]
            launch = parse_launch(_to_tree(config), overridden_keys(overrides))
            # Hydra has read the arguments by now, and wandb would upload them as they stand in sys.argv.
            sys.argv[1:] = [*flags, *map(redacted_argument, given.overrides)]
            with replaced_attribute(OmegaConf, "to_yaml", _ORIGINAL_TO_YAML):  # the user's own code gets the real one
                command(launch)

    register_schema()
    Plugins.instance().register(_Recipes)
    # verl's YAML files add its own folder to the search path, for the `ppo_trainer` that is built in here.
    warnings.filterwarnings("ignore", "provider=hydra.searchpath.*verl.*is not available")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, where it would print and exit 1
    with exit_on_user_error():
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
            recipes = ", ".join(sorted(path.stem for path in RECIPES.glob("*.yaml")))
            message = f"{first_line(error)}\nThe built-in recipes are {recipes}. For your own, add --config-dir FOLDER."
            if "megatron" in first_line(error):
                message += " There is no Megatron trainer: training is by FSDP2."
            raise UserError(message) from error
        except (HydraException, OmegaConfBaseException, YAMLError) as error:
            raise UserError(str(error).partition("\n\n")[0][:2000]) from error
        except RecursionError as error:
            raise UserError(f"The settings are nested over {MOST_NESTING} levels deep, which is the limit.") from error
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            sys.exit(130)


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
