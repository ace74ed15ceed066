"""Tries five possible causes of a reported collapse of R1-style training, one at a time, on a small model."""

import argparse
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.health import half_lost_at, held_out
from benchmarks.launch import read_lines, train_small_runs
from benchmarks.toy_task import prepare
from rlcore.settings.verl_keys import ACTOR, ROLLOUT

HIGH_RATE, SEEDS = 1e-3, 3  # it stands for the reported rate, which is five times the recipe's
OPTIONS = f"{ACTOR}.policy_loss.loss_kwargs"
# The reported run's settings, with none of the five causes.
CONTROL: dict[str, Any] = {
    "trainer.plugins": Path(__file__).with_name("collapse_emulation.py"),
    "trainer.total_training_steps": 30,
    "trainer.test_freq": 5,
    "trainer.save_best": False,
    "data.train_batch_size": 4,
    "algorithm.norm_adv_by_std_in_grpo": False,
    "algorithm.cut_off.zero_reward": True,
    f"{ROLLOUT}.n": 14,
    f"{ACTOR}.ppo_epochs": 3,
    f"{ACTOR}.clip_ratio_high": 0.3,
    f"{ACTOR}.clip_ratio_c": 1e9,
    f"{ACTOR}.optim.lr": HIGH_RATE / 5,
    f"{ACTOR}.optim.weight_decay": 0,
    f"{ACTOR}.policy_loss.loss_mode": "emulated",
    f"{OPTIONS}.bfloat16_weights": False,
}
CAUSES: dict[str, dict[str, Any]] = {
    "1 five times the rate, on float32 weights": {f"{ACTOR}.optim.lr": HIGH_RATE},
    "bfloat16 weights at that rate": {f"{ACTOR}.optim.lr": HIGH_RATE, f"{OPTIONS}.bfloat16_weights": True},
    "2 cut-off samples masked": {"algorithm.cut_off.mask": True},
    "3 one prompt an update": {"data.train_batch_size": 1},
    "4 truncated and penalised sampling": {
        f"{ROLLOUT}.top_p": 0.95,
        f"{ROLLOUT}.top_k": 50,
        f"{ROLLOUT}.repetition_penalty": 1.05,
    },
    "5 a token mean for each card": {f"{OPTIONS}.sequences_a_card": 2},
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.collapse_study", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the runs go")
    root = parser.parse_args().folder
    base = prepare(root / "task") | CONTROL
    cases = {"none": {}, **CAUSES}
    folders = {name: [root / f"{name.split()[0]}-{seed}" for seed in range(SEEDS)] for name in cases}
    train_small_runs(
        {folders[name][seed]: base | cases[name] | {"trainer.seed": seed} for seed in range(SEEDS) for name in cases}
    )
    print("| Cause | Best held-out reward | At the end | Lost half a gain | Collapses found |\n|---|---|---|---|---|")
    for name, runs in folders.items():
        rewards = [held_out(folder) for folder in runs]
        kinds = {f["kind"] for folder in runs for f in read_lines(folder / "findings.jsonl") if f.get("collapse")}
        best, ends = fmean(max(r.values()) for r in rewards), ", ".join(f"{r[max(r)]:.2f}" for r in rewards)
        lost = sum(half_lost_at(r) is not None for r in rewards)
        print(f"| {name} | {best:.2f} | {ends} | {lost} of {SEEDS} | {', '.join(sorted(kinds))} |")


if __name__ == "__main__":
    main()
