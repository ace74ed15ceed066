"""Says whether a run fits on a GPU and how long a step may take, from the model's config.json alone."""

import argparse
import sys

from rlcore.errors import UserError
from rlcore.settings.parse import Launch
from trainer.command_line import run_command
from trainer.observability.console import Console


def _estimate(launch: Launch, gpu_name: str, as_json: bool) -> bool:
    if launch.settings.sft.enable:
        raise UserError("There is no estimate for supervised fine-tuning. A run plans its memory as it starts.")
    # torch and transformers take seconds to import, which a mistyped key should not cost.
    from trainer.estimation.estimate import estimate
    from trainer.estimation.gpus import find_gpu
    from trainer.estimation.report import to_json, to_text

    result = estimate(launch.settings, find_gpu(gpu_name))
    if as_json:
        print(to_json(result))
    else:
        Console().say(to_text(result))
    return result.fit.fits


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m trainer.estimate",
        usage="%(prog)s --gpu NAME_OR_GIB [--json] [--config-name RECIPE] key=value ...",
        description=__doc__,
        epilog="The other arguments are those of trainer.main. trainer.n_gpus_per_node is 1 unless you set it. "
        "The exit status is 0 if the run fits, and 2 if not.",
        allow_abbrev=False,
    )
    parser.add_argument("--gpu", required=True, metavar="NAME_OR_GIB", help="such as H100, A100-40GB, 4090 or 23.5")
    parser.add_argument("--json", action="store_true", help="print one JSON object, whether or not the run fits")
    options, sys.argv[1:] = parser.parse_known_args()
    verdicts: list[bool] = []

    run_command(lambda launch: verdicts.append(_estimate(launch, options.gpu, options.json)))
    sys.exit(0 if all(verdicts) else 2)


if __name__ == "__main__":
    main()
