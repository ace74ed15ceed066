"""Turns a command line's recipe and overrides into settings, with Hydra."""

import os
import sys
import warnings
from collections.abc import Callable

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from yaml import YAMLError

from rlcore.errors import UserError, exit_on_user_error, first_line
from rlcore.paths import absolute
from rlcore.settings.overrides import RECIPES, force_overrides, overridden_keys, register_schema
from rlcore.settings.parse import Launch, parse_launch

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
        given = OmegaConf.to_container(config)
        assert isinstance(given, dict)
        with exit_on_user_error():  # before Hydra sees the error and adds a line of its own
            command(parse_launch(given, overridden_keys(HydraConfig.get().overrides.task)))

    register_schema()
    Plugins.instance().register(_Recipes)
    # verl's YAML files add its own folder to the search path, for the `ppo_trainer` that is built in here.
    warnings.filterwarnings("ignore", "provider=hydra.searchpath.*verl.*is not available")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, where it would print and exit 1
    with exit_on_user_error():
        given = get_args_parser().parse_intermixed_args()
        flags = [argument for argument in sys.argv[1:] if argument not in given.overrides]
        if given.config_path:  # Hydra would read it from this file's folder. In a verl launch, `config` is verl's own
            flags.append(f"--config-path={RECIPES if given.config_path == 'config' else absolute(given.config_path)}")
        sys.argv[1:] = [*_QUIET_HYDRA, *force_overrides(given.overrides), *flags]
        try:
            compose()
        except MissingConfigException as error:
            recipes = ", ".join(sorted(path.stem for path in RECIPES.glob("*.yaml")))
            raise UserError(
                f"{first_line(error)}\nThe built-in recipes are {recipes}. For your own, add --config-dir FOLDER."
                + " There is no Megatron trainer: training is by FSDP2." * ("megatron" in first_line(error))
            ) from error
        except (HydraException, YAMLError) as error:
            raise UserError(str(error).partition("\n\n")[0]) from error
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            sys.exit(130)
