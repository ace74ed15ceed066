"""Trains the GSM8K recipe for three steps on a random model, with no download.

It reports each step beside its roofline, and each phase's peak memory beside the plan's. It exits 1 if the run fails
or does not train. Speed and memory do not change the exit status.
"""

import argparse
import math
import random
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import noise_reward
from benchmarks.launch import command, in_new_process, read_lines, write_json
from benchmarks.workloads import made_up_words, tokenizer_path, write_model
from rlcore.data.files import find_files, write_splits
from rlcore.data.records import make_row
from rlcore.data.rows import read_rows
from rlcore.errors import exit_on_user_error
from rlcore.settings.schema.data import DataSettings

RECIPE = "qwen3_gsm8k_grpo"
STEPS = 3
PROMPT_TOKENS = (50, 150)  # GSM8K's prompts have about 100, with the instruction and the chat template
_MEASURED_MEMORY = "perf/peak_memory_gb/"
_PLANNED_MEMORY = "perf/planned_memory_gb/"
_STEP_METRICS = (
    "prompt_length/mean",
    "response_length/mean",
    "actor/grad_norm",
    "actor/skipped_updates",
    "training/rollout_logprobs_diff_mean",
    "perf/mfu/actor",
)


@dataclass(frozen=True)
class Size:
    shape: str
    prompts: int
    settings: dict[str, Any]


SIZES = {
    # A random model's responses nearly all reach the limit of 1,024 tokens, so the recipe's 1,024 prompts would take
    # minutes a step. These still fill one of its mini-batches of 80 and start a second, so every phase runs.
    "cuda": Size("qwen3-1.7b", prompts=96, settings={}),
    "cpu": Size(
        "small",
        prompts=4,
        settings={"data.max_response_length": 16, "actor_rollout_ref.actor.ppo_mini_batch_size": 2},
    ),
}


def write_made_up_prompts(folder: Path, shape: str, count: int) -> Path:
    words = made_up_words(shape)
    rng = random.Random(0)
    rows = []
    for _ in range(count):
        text = " ".join(rng.choices(words, k=rng.randint(*PROMPT_TOKENS)))
        rows.append(make_row("noise", text, ""))
    (path,) = write_splits(str(folder), {"train": rows})
    return path


def words_in(data: Path) -> list[str]:
    """Returns the prompts' words, most frequent first. Each becomes a token, or all prompts would look alike."""
    counts = Counter[str]()
    for row in read_rows(find_files([str(data)]), DataSettings()):
        for text in row.texts:
            counts.update(text.split())
    return [word for word, _ in counts.most_common()]


def summarize(lines: list[dict[str, float]]) -> dict[str, Any]:
    """`lines` are those of metrics.jsonl. A phase's memory is its largest over the steps."""
    steps = []
    for line in lines:
        phases = {}
        for key, roofline in line.items():
            if key.startswith("perf/floor_s/"):
                phase = key.removeprefix("perf/floor_s/")
                phases[phase] = {"measured": line[f"timing_s/{phase}"], "roofline": roofline}
        steps.append({"seconds": phases} | {key: line.get(key) for key in _STEP_METRICS})

    def largest(key: str) -> float | None:
        return max((line[key] for line in lines if key in line), default=None)

    memory = {}
    for line in lines:
        for key in line:
            if key.startswith(_MEASURED_MEMORY):
                phase = key.removeprefix(_MEASURED_MEMORY)
                memory[phase] = {"measured": largest(key), "planned": largest(_PLANNED_MEMORY + phase)}
    return {"steps": steps, "peak_memory_gib": memory}


def find_errors(steps: list[dict[str, Any]]) -> list[str]:
    """The trainer itself stops a run whose engine disagrees with it, so that needs no check here."""
    errors = []
    if len(steps) != STEPS:
        errors.append(f"The run finished {len(steps)} of its {STEPS} steps.")
    for number, step in enumerate(steps, 1):
        norm = step["actor/grad_norm"]
        if norm is None or not 0 < norm < math.inf:
            errors.append(f"The gradient's norm in step {number} is {norm}.")
        if step["actor/skipped_updates"]:
            errors.append(f"Step {number} skipped an update whose gradient was not finite.")
    return errors


def print_report(report: dict[str, Any]) -> None:
    print(f"\n{RECIPE} on a random {report['shape']} model, with {report['prompts_per_step']} prompts a step")
    print(f"  {'seconds':<22}{'measured':>9}{'roofline':>10}{'times':>8}")
    for number, step in enumerate(report["steps"], 1):
        seconds = step["seconds"]["step"]
        ratio = seconds["measured"] / seconds["roofline"]
        print(f"  step {number:<17}{seconds['measured']:9.2f}{seconds['roofline']:10.2f}{ratio:8.2f}")
    print(f"  {'peak memory, GiB':<22}{'measured':>9}{'planned':>10}")
    for phase, memory in report["peak_memory_gib"].items():
        if memory["planned"] is None:
            planned = f"{'-':>10}"
        elif memory["measured"] > memory["planned"]:
            planned = f"{memory['planned']:10.2f}  above the plan"
        else:
            planned = f"{memory['planned']:10.2f}"
        print(f"  {phase:<22}{memory['measured']:9.2f}{planned}")
    for error in report["errors"]:
        print(f"Error: {error}")


def train_recipe(folder: Path, options: argparse.Namespace) -> bool:
    """Returns whether the run trained. It reports the steps so far even when it is interrupted."""
    size = SIZES[options.device]
    prompts = options.prompts or size.prompts
    if options.data:
        data = options.data.absolute()
        known_words = words_in(data)
    else:
        data = write_made_up_prompts(folder, size.shape, prompts * STEPS)
        known_words = []
    model = in_new_process(write_model, size.shape, folder / "model", options.device, known_words)
    changes: dict[str, Any] = size.settings | {
        "data.train_batch_size": prompts,
        "data.val_files": [],
        "trainer.device": options.device,
        "trainer.n_gpus_per_node": 1,
        "trainer.total_training_steps": STEPS,
        "trainer.save_freq": -1,
        "trainer.test_freq": -1,
        "trainer.max_restarts": 0,  # a restart would hide a worker's death
    }
    inputs = {
        "data.train_files": data,
        "actor_rollout_ref.model.path": model,
        "actor_rollout_ref.model.tokenizer_path": tokenizer_path(model),
        "custom_reward_function.path": noise_reward.__file__,  # no answer is right, so GSM8K's would give no gradient
    }
    exit_status = None
    try:
        launch = [*command(folder / "run", changes | inputs), "--config-name", RECIPE]
        exit_status = subprocess.run(launch, check=False).returncode
    finally:
        metrics = folder / "run/metrics.jsonl"
        report = {
            "recipe": RECIPE,
            "shape": size.shape,
            "data": str(options.data or "made-up prompts"),
            "reward": "noise",
            "prompts_per_step": prompts,
            "changed_settings": changes,
            **summarize(read_lines(metrics) if metrics.exists() else []),
        }
        report["errors"] = find_errors(report["steps"])
        if exit_status:
            report["errors"].append(f"The trainer exited with status {exit_status}.")
        if options.json:
            write_json(options.json, report)
        print_report(report)
    return not report["errors"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipe", description=__doc__)
    parser.add_argument(
        "--device",
        choices=SIZES,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="a GPU trains a model of Qwen3-1.7B's shape, and a CPU a tiny one",
    )
    parser.add_argument("--data", type=Path, help="such as data/gsm8k/train.parquet (default: made-up prompts)")
    parser.add_argument("--prompts", type=int, help=f"a step's prompts (default: {SIZES['cuda'].prompts} on a GPU)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report to this file")
    options = parser.parse_args()
    if options.prompts is not None and options.prompts < 1:
        parser.error("--prompts must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, and torch sees no GPU")
    with exit_on_user_error(), tempfile.TemporaryDirectory() as folder:
        trained = train_recipe(Path(folder), options)
    sys.exit(0 if trained else 1)


if __name__ == "__main__":
    main()
