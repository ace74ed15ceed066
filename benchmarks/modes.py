"""Compares synchronous steps, partial rollouts and a pipeline on the same devices, with long-tailed lengths."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.step import in_new_process
from benchmarks.workloads import WORKLOADS, Workload, write_model

GOAL, LAG = 1.5, 2
ON_A_CPU = Workload(8, 4, 32, 256, median=19)  # the long tail, at a sixteenth of its lengths


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modes", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--workers", type=int, default=max(torch.cuda.device_count(), 2))
    parser.add_argument("--rollout-gpus", type=int, help="default: half")
    parser.add_argument(
        "--steps", type=int, default=10, help="timed steps, between those that fill and drain the queue"
    )
    options = parser.parse_args()
    workload, shape = (WORKLOADS["long-tail"], "qwen3-1.7b") if options.device == "cuda" else (ON_A_CPU, "small")
    modes: dict[str, dict[str, Any]] = {
        "Synchronous": {},
        "Partial rollouts": {"pipeline.partial_rollouts": True},
        "Pipelined": {
            "actor_rollout_ref.hybrid_engine": False,
            "pipeline.rollout_gpus": options.rollout_gpus or "null",
        },
    }
    common = {"trainer.device": options.device, "trainer.n_gpus_per_node": options.workers, "pipeline.max_lag": LAG}
    rows, speeds = workload.rows(shape, options.steps + 2 * (LAG + 1)), []
    table = ["| Mode | Trained tokens a second | Times the first | Trainer idle | Engines idle |", "|---" * 5 + "|"]
    with tempfile.TemporaryDirectory() as name:
        model = in_new_process(write_model, shape, Path(name) / "model", options.device)
        for number, (mode, settings) in enumerate(modes.items()):
            steps = workload.train(model, rows, Path(name) / str(number), common | settings)[LAG + 1 : -LAG - 1]
            seconds, waiting = (sum(step[f"timing_s/{phase}"] for step in steps) for phase in ("step", "gen"))
            # On shared devices, each side is idle in the other's turn.
            idle = [s.get("pipeline/rollout_idle_share", 1 - s["timing_s/gen"] / s["timing_s/step"]) for s in steps]
            engines_idle = sum(share * step["timing_s/step"] for share, step in zip(idle, steps, strict=True))
            tokens = sum(step["response_length/mean"] for step in steps) * workload.prompts * workload.samples
            speeds.append(speed := tokens / seconds)
            shares = f"{waiting / seconds:.0%} | {engines_idle / seconds:.0%}"
            table.append(f"| {mode} | {speed:,.0f} | {speed / speeds[0]:.2f} | {shares} |")
    print("", *table, sep="\n")
    if options.device == "cuda":
        print(f"Goal, a pipeline {GOAL} times as fast: {'met' if speeds[-1] >= GOAL * speeds[0] else 'missed'}")
        sys.exit(speeds[-1] < GOAL * speeds[0])


if __name__ == "__main__":
    main()
