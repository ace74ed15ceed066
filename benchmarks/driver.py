"""Measures the driver's share of a step, at one batch size and at ten times that. Exits 1 if it grows."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.workloads import Workload, write_model

BASE = Workload(16, 4, 32, 64)


def main() -> None:
    shares, lines = [], []
    with tempfile.TemporaryDirectory() as name:
        model = write_model("small", Path(name) / "model", "cpu")
        for workload in (BASE, replace(BASE, prompts=10 * BASE.prompts)):
            _, *steps = workload.train(model, workload.rows("small", 4), Path(name) / str(workload.prompts), {})
            driver, step = (sum(s[key] for s in steps) / len(steps) for key in ("perf/driver_cpu_s", "timing_s/step"))
            shares.append(driver / step)
            lines.append(
                f"{workload.prompts * workload.samples} sequences: {driver:.3f} s of {step:.2f}, {shares[-1]:.1%}"
            )
    print("\nThe driver's processor time in a step", *lines, sep="\n")
    sys.exit(shares[1] > shares[0])


if __name__ == "__main__":
    main()
