"""Measures the driver's share of a step, at one batch size and at ten times that. Exits 1 if it grows."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.workloads import WORKLOADS, Workload, write_model

CASES = {
    "small": ("small", Workload(16, 4, 32, 64)),
    "quickstart": (None, WORKLOADS["quickstart"]),
    "uniform": ("qwen3-1.7b", WORKLOADS["uniform"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.driver", description=__doc__)
    parser.add_argument("--workload", choices=CASES, default="small", help="uniform needs a GPU (default: small)")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that is not (default: 3)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps is at least 1")
    if options.workload == "uniform" and not torch.cuda.is_available():
        parser.error("--workload is uniform, and torch sees no GPU")
    (shape, base), shares, lines = CASES[options.workload], [], []
    with tempfile.TemporaryDirectory() as name:
        model = write_model(shape, Path(name) / "model", "cpu")
        for workload in (base, replace(base, prompts=10 * base.prompts)):
            rows = workload.rows(shape, options.steps + 1)
            _, *steps = workload.train(model, rows, Path(name) / str(workload.prompts), {})
            driver, step = (fmean(s[key] for s in steps) for key in ("perf/driver_cpu_s", "timing_s/step"))
            shares.append(driver / step)
            lines.append(
                f"{workload.prompts * workload.samples} sequences: {driver:.3f} s of {step:.2f}, {shares[-1]:.2%}"
            )
    print("\nThe driver's processor time in a step", *lines, sep="\n")
    sys.exit(shares[1] > shares[0])


if __name__ == "__main__":
    main()
