"""python -m trainer.main [--config-name RECIPE] key=value ..."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rlcore.settings.parse import Launch
from trainer.command_line import run_command
from trainer.observability.console import Console
from trainer.plan.describe import check_sharding, describe_plan
from trainer.plan.engine import require_engine
from trainer.signals import Signals
from workers.cluster.ray_defaults import driver_variables


def _train(launch: Launch) -> None:
    console = Console()
    if launch.settings.trainer.dry_run:
        if per_node := launch.settings.trainer.n_gpus_per_node:
            check_sharding(launch.settings, per_node)
        console.say(describe_plan(launch))
        return
    require_engine(launch.settings.actor_rollout_ref.rollout)
    os.environ.update(driver_variables())
    with console.capturing():
        import torch  # imported late, since torch, transformers and Ray take seconds to import

        from trainer.run import run

        torch.set_num_threads(1)  # the driver's tensors are small, and idle threads spin on the workers' cores
        gc.freeze()  # otherwise each full collection walks all the imported objects, and stalls a step
        atexit.register(gc.unfreeze)  # Triton reports what is still frozen at the exit as leaked
        signals = Signals()
        run(launch, console, _ray_and_signal_handlers(signals), signals)


@contextmanager
def _ray_and_signal_handlers(signals: Signals) -> Iterator[None]:
    from workers.cluster.connection import connect

    with connect():
        # Ray has just set a handler that prints a native stack trace, and may abort in the middle of the clean-up.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        with signals.handled():
            yield


def main() -> None:
    run_command(_train)


if __name__ == "__main__":
    main()
