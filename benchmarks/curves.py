"""Runs the quickstart with GRPO, ReMax and PPO, and plots the held-out reward. Exits 1 unless each one's rises."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from benchmarks.launch import train

ALGORITHMS: dict[str, dict[str, Any]] = {
    "GRPO": {},
    "ReMax": {"algorithm.adv_estimator": "remax"},
    "PPO": {"algorithm.adv_estimator": "gae", "critic.model.path": "${actor_rollout_ref.model.path}"},
}
REWARD, ERROR = "val-core/arithmetic/reward/mean@1", "val-aux/arithmetic/reward/stderr@1"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.curves", description=__doc__)
    parser.add_argument("picture", type=Path, help="the file to write, such as docs/curves.png")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    figure, summaries, all_rise = Figure(figsize=(6.4, 3.6), layout="constrained"), [], True
    axes = figure.subplots()
    axes.set(xlabel="step", ylabel="held-out reward, with its standard error", title="The quickstart")
    for name, settings in ALGORITHMS.items():
        common = {"trainer.test_freq": 2, "trainer.save_best": False, "trainer.seed": options.seed}
        with tempfile.TemporaryDirectory() as folder:
            lines = train(Path(folder), common | settings, "--config-name", "quickstart")
        steps, rewards, errors = zip(*((m["step"], m[REWARD], m[ERROR]) for m in lines if REWARD in m), strict=True)
        axes.errorbar(steps, rewards, errors, label=name, marker="o", capsize=3)
        seconds = fmean(line["timing_s/step"] for line in lines[1:])
        summaries.append(f"{name}: {rewards[0]:.2f} to {rewards[-1]:.2f}, at {seconds:.1f} s a step")
        all_rise &= rewards[-1] > rewards[0] + 2 * errors[-1]
    axes.legend()
    figure.savefig(options.picture, dpi=110)
    print("\n".join(summaries))
    sys.exit(not all_rise)


if __name__ == "__main__":
    main()
