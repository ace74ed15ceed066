"""python -m trainer.main [--config-name RECIPE] key=value ..."""

from trainer.api.jobs import start_training
from trainer.command_line import run_command
from trainer.process import as_command


def main() -> None:
    run_command(lambda launch: start_training(launch, as_command))


if __name__ == "__main__":
    main()
