"""python -m trainer.sft model.path=MODEL data.train_files=FILE key=value ..."""

from rlcore.settings.dialects import SFT
from trainer.api.jobs import start_training
from trainer.command_line import run_command
from trainer.process import as_command


def main() -> None:
    run_command(lambda launch: start_training(launch, as_command), recipe="sft_trainer_engine", dialect=SFT)


if __name__ == "__main__":
    main()
