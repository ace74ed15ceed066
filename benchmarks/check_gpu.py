"""Checks the GPU path, with no download: the tests marked gpu, a timed step, and a model that learns."""

import subprocess
import sys
import time

from rlcore.errors import exit_on_user_error
from workers.cluster.devices import usable_local_gpus

CHECKS = {
    "tests marked gpu": ["pytest", "-m", "gpu"],
    "a step beside TRL": ["benchmarks.step", "--workloads", "uniform", "--shapes", "qwen3-1.7b", "--steps", "1"],
    "learning from scratch": ["benchmarks.from_scratch", "--device", "cuda"],
}


def main() -> None:
    with exit_on_user_error():
        usable_local_gpus(required=True)
    statuses, lines = [], []
    for name, command in CHECKS.items():
        start = time.monotonic()
        statuses.append(subprocess.run([sys.executable, "-m", *command], check=False).returncode)
        lines.append(f"{'FAILED' if statuses[-1] else 'passed'}  {name} ({time.monotonic() - start:.0f} s)")
    print("", *lines, sep="\n")
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
