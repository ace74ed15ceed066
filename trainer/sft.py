"""python -m trainer.sft model.path=MODEL data.train_files=FILE key=value ..."""

import sys

from rlcore.errors import UserError
from rlcore.settings.dialects import SFT
from trainer.api.jobs import start_training
from trainer.command_line import exit_on_error_or_interrupt, run_command
from trainer.process import as_command

# verl's launches choose among its config groups, as in `engine=fsdp`. Each has one choice here.
_GROUPS = {"engine": "fsdp", "optim": "fsdp", "model": "hf_model"}


def _chooses_a_group(argument: str) -> bool:
    """Refuses any choice but the one that is built in."""
    group, equals, choice = argument.lstrip("+").partition("=")
    if not equals or group not in _GROUPS or not choice.isidentifier() or choice == "null":
        return False
    if choice != _GROUPS[group]:
        remedy = "Name the model with model.path." if group == "model" else "Training is by FSDP2, so leave it out."
        raise UserError(f"{argument} is not supported. {remedy}")
    return True


def main() -> None:
    with exit_on_error_or_interrupt():
        sys.argv[1:] = [argument for argument in sys.argv[1:] if not _chooses_a_group(argument)]
    run_command(lambda launch: start_training(launch, as_command), recipe="sft_trainer_engine", dialect=SFT)


if __name__ == "__main__":
    main()
