"""Counts the tokens that the curriculum and DAPO's filter generate until a toy task's held-out reward reaches 0.8.

Half of the prompts ask for a copy of three digits, which the model can already write. A quarter ask for their reverse,
which it has to learn. The rest ask the same, and have a label that no response can match.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks import toy_task
from benchmarks.launch import command, write_json
from rlcore.data.records import make_row
from trainer.observability.metrics_file import MetricsFile

TARGET_REWARD = 0.8
MOST_TOKEN_SHARE = 0.6
_HELD_OUT = 256
_MOST_STEPS = 300
_COPY = "."  # a prompt ends with this to ask for a copy, and with "=" to ask for the reverse
_FILTER = {"algorithm.filter_groups.enable": True, "trainer.test_freq": 2}  # its steps generate more
METHODS: dict[str, dict[str, Any]] = {
    "filter": _FILTER,
    "curriculum": {"algorithm.curriculum": True},
    "both": _FILTER | {"algorithm.curriculum": True},
    "neither": {},
}


@dataclass(frozen=True)
class Cost:
    tokens: float  # generated for training, with the groups that the filter dropped
    steps: int
    epochs: int


def prepare(folder: Path, rows: int) -> dict[str, Any]:
    """Writes `rows` training rows and a supervised model. Only prompts of the kind to be learned are held out."""
    questions = toy_task.all_questions()
    seen = questions[_HELD_OUT:]

    def example(digits: tuple[str, ...], rng: random.Random) -> list[str]:
        return [*digits, _COPY, *digits] if rng.random() < 0.5 else toy_task.reverse_or_copy(digits, rng)

    def row(source: str, digits: tuple[str, ...]) -> dict[str, Any]:
        answer = {"solved": digits, "unsolvable": ("no", "such", "words")}.get(source, digits[::-1])
        prompt = " ".join([*digits, _COPY if source == "solved" else "="])
        return make_row(source, prompt, " ".join(answer), chat=False, index=0)

    kinds = {"solved": seen[-rows // 2 :], "learnable": seen[: rows // 4], "unsolvable": seen[rows // 4 : rows // 2]}
    splits = {
        "train": [row(source, digits) for source, chosen in kinds.items() for digits in chosen],
        "test": [row("held_out", digits) for digits in questions[:_HELD_OUT]],
    }
    model = toy_task.supervise(seen, example, "cpu", folder / "model")
    return toy_task.grpo_settings(splits, model, folder, "cpu") | {
        "actor_rollout_ref.actor.fsdp_config.dtype": "float32",
        "actor_rollout_ref.rollout.dtype": "float32",
        "trainer.total_training_steps": _MOST_STEPS,
        "trainer.test_freq": 4,
    }


def cost_to_target(history: list[tuple[int, dict[str, float]]], samples_per_step: int) -> Cost | None:
    """The tokens are interpolated between the first validation that reaches the target and the one before it."""
    tokens = 0.0
    before: tuple[float, float] | None = None  # the tokens and the reward at the last validation
    for step, metrics in history:
        trained = metrics.get("response_length/mean", 0) * samples_per_step
        tokens += metrics.get("filter_groups/generated_tokens", trained)
        reward = metrics.get(toy_task.HELD_OUT_REWARD)
        if reward is None:
            continue
        if reward >= TARGET_REWARD and before:
            share = (TARGET_REWARD - before[1]) / (reward - before[1])
            return Cost(before[0] + share * (tokens - before[0]), step, int(metrics["training/epoch"]) + 1)
        before = tokens, reward
    return None


def measure(folder: Path, settings: dict[str, Any]) -> Cost | None:
    """Trains until the target is reached. Returns None if the run ends first."""
    samples = settings["data.train_batch_size"] * settings["actor_rollout_ref.rollout.n"]
    metrics = MetricsFile(folder / "metrics.jsonl")
    with subprocess.Popen(command(folder, settings), stdout=subprocess.DEVNULL) as run:
        while run.poll() is None:
            time.sleep(2)
            if cost := cost_to_target(list(metrics.read()), samples):
                run.terminate()
                return cost
    if run.returncode:
        sys.exit(f"The run in {folder} ended with status {run.returncode}.")
    return cost_to_target(list(metrics.read()), samples)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.curriculum", description=__doc__)
    parser.add_argument("--rows", type=int, default=256, choices=[128, 256, 512, 1024])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="keep the runs and results.json in a new folder")
    options = parser.parse_args()
    if options.output and options.output.exists():
        parser.error(f"{options.output} exists.")
    costs: dict[str, list[Cost]] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = (options.output or Path(name)).absolute()
        settings = prepare(folder, options.rows)
        for method in options.methods:
            for seed in options.seeds:
                cost = measure(folder / f"{method}_{seed}", settings | METHODS[method] | {"trainer.seed": seed})
                if cost is None:
                    sys.exit(f"{method}, seed {seed}: no reward of {TARGET_REWARD} in {_MOST_STEPS} steps.")
                text = f"{cost.tokens:,.0f} tokens, {cost.steps} steps, {cost.epochs} epochs"
                print(f"{method}, seed {seed}: {text}", flush=True)
                costs.setdefault(method, []).append(cost)
        write_json(folder / "results.json", {method: list(map(asdict, found)) for method, found in costs.items()})
    if "filter" in costs:
        totals = {method: sum(cost.tokens for cost in found) for method, found in costs.items()}
        for method, total in totals.items():
            print(f"{method}: {total / totals['filter']:.0%} of the filter's tokens")
        if "curriculum" in totals:
            is_met = totals["curriculum"] <= MOST_TOKEN_SHARE * totals["filter"]
            print(f"Target, at most {MOST_TOKEN_SHARE:.0%} for the curriculum: {'met' if is_met else 'missed'}")
            sys.exit(not is_met)


if __name__ == "__main__":
    main()
