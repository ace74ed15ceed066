"""python -m trainer.main [--config-name RECIPE] key=value ..."""

import atexit
import gc
import os
import sys
import warnings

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
from rlcore.settings.parse import parse_launch
from trainer.console import Console
from trainer.plan import check_sharding, describe_plan
from trainer.plan_engine import require_engine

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


@hydra.main(str(RECIPES), "ppo_trainer", version_base="1.3")
def _launch(config: DictConfig) -> None:
    given = OmegaConf.to_container(config)
    assert isinstance(given, dict)
    with exit_on_user_error():  # before Hydra sees the error and adds a line of its own
        overridden = overridden_keys(HydraConfig.get().overrides.task)
        launch, console = parse_launch(given, overridden), Console()
        if launch.settings.trainer.dry_run:
            if per_node := launch.settings.trainer.n_gpus_per_node:
                check_sharding(launch.settings, per_node)
            console.say(describe_plan(launch))
            return
        require_engine(launch.settings.actor_rollout_ref.rollout)
        with console.capturing():
            import torch  # it, transformers and Ray take seconds to import

            from trainer.run import run

            torch.set_num_threads(1)  # the driver's tensors are small, and idle threads spin on the workers' cores
            gc.freeze()  # or each full collection walks all that they made, and stalls a step
            atexit.register(gc.unfreeze)  # Triton reports what is still frozen at the exit as leaked
            run(launch, console)


def main() -> None:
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
            _launch()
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


if __name__ == "__main__":
    main()
