"""Checks the GPU path, with no download. Exits 1 if a part finds an error. Speed is only reported."""

import argparse
import os
import signal
import sys
from pathlib import Path

from benchmarks.check_gpu.machine import Machine, describe_machine
from benchmarks.check_gpu.parts import PARTS
from benchmarks.check_gpu.run import PartRunner
from benchmarks.check_gpu.summary import Summary
from benchmarks.launch import in_new_process
from rlcore.errors import UserError, exit_on_user_error

TIME_LIMIT_SECONDS = 435  # with the start-up and the clean-up, a part alone then takes under 8 minutes


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.check_gpu",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:<17}{part.description}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all of them")
    parser.add_argument(
        "--summary",
        type=Path,
        default=Path("gpu-check.json"),
        metavar="FILE",
        help="the file that results are added to (default: %(default)s)",
    )
    parser.add_argument(
        "--time-limit",
        type=float,
        default=TIME_LIMIT_SECONDS,
        metavar="SECONDS",
        help="for each part (default: %(default)s)",
    )
    parser.add_argument("--data", type=Path, metavar="FILE", help="prompts for the recipe part (default: made-up ones)")
    parser.add_argument("--prompts", type=int, metavar="N", help="the recipe part's batch size, in prompts")
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu tries the check itself: the scripts run at a tiny size, and tests that need a GPU are skipped",
    )
    options = parser.parse_args(arguments)
    for name in options.parts:
        if name not in PARTS:
            parser.error(f"there is no part {name}. The parts are {', '.join(PARTS)}")
    if not options.time_limit > 0:
        parser.error("--time-limit must be above 0")
    if options.prompts is not None and options.prompts < 1:
        parser.error("--prompts must be at least 1")
    if options.data is not None and not options.data.exists():
        parser.error(f"--data {options.data} does not exist")
    return options


def recipe_arguments(options: argparse.Namespace) -> list[str]:
    arguments = []
    if options.data is not None:
        arguments += ["--data", str(options.data.absolute())]
    if options.prompts is not None:
        arguments += ["--prompts", str(options.prompts)]
    return arguments


def require_gpu(machine: Machine) -> None:
    if machine.gpus:
        return
    versions = machine.versions
    if versions["cuda"] is None:
        cause = f"torch {versions['torch']} was built without CUDA"
    elif versions["driver"] is None:
        cause = "nvidia-smi finds no driver"
    else:
        cause = (
            f"torch {versions['torch']} is built for CUDA {versions['cuda']}, and the driver is {versions['driver']}"
        )
    raise UserError(
        f"This check needs a GPU, and torch sees none: {cause}.\n"
        "Check nvidia-smi and CUDA_VISIBLE_DEVICES. To try the check itself without a GPU, add --device cpu."
    )


def check(options: argparse.Namespace, machine: Machine) -> list[str]:
    """Runs the parts, and returns the names of those that found an error."""
    if options.device == "cuda":
        require_gpu(machine)
    summary = Summary(options.summary, machine, options.device)
    runner = PartRunner(machine, options.device, options.time_limit, summary)
    failed = []
    try:
        for name in options.parts or PARTS:
            part = PARTS[name]
            print(f"\n=== {name}: {part.description}", flush=True)
            result = runner.run(name, part, recipe_arguments(options) if name == "recipe" else [])
            print(f"=== {name}: {result.status}. {result.reason or ''}".rstrip(), flush=True)
            if part.checks_correctness and result.status in ("failed", "timed out"):
                failed.append(name)
    finally:
        print(f"\n{summary.table()}\n\nThe summary file is {options.summary}.", flush=True)
    return failed


def main() -> None:
    options = parse_options(sys.argv[1:])
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part's processes are ended
    try:
        with exit_on_user_error():
            failed = check(options, in_new_process(describe_machine))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
