"""Tries the health monitor on real runs of a small model, sick and sound. Exits 1 on a miss or a false alarm."""

import argparse
import sys
from pathlib import Path
from typing import Any

from benchmarks.launch import read_lines, train_small_runs
from benchmarks.toy_task import HELD_OUT_REWARD, TASKS, prepare
from rlcore.settings.verl_keys import ACTOR, MODEL

FLAW, STEPS, ESTIMATOR = (
    "custom_reward_function.reward_kwargs.flaw",
    "trainer.total_training_steps",
    "algorithm.adv_estimator",
)
RISING_RATE = {f"{ACTOR}.optim.lr": 0.003, f"{ACTOR}.optim.lr_warmup_steps": 40, STEPS: 40, "trainer.test_freq": 1}
HACKED = {f"{ACTOR}.optim.lr": 0.0003, STEPS: 50, "trainer.test_freq": 2}

# The kind of finding that each must get.
SICK: dict[str, tuple[str, dict[str, Any]]] = {
    "a format that no answer has": ("dead_reward", {FLAW: "absent_format", STEPS: 21}),
    "a reward that finds no answer": ("no_signal", {FLAW: "absent_marker", STEPS: 11}),
    "a reward that pays for length": ("truncation", {FLAW: "pays_for_length", **HACKED}),
    "a reward that pays for a word": ("repetition", {FLAW: "pays_for_a_word", **HACKED}),
    "a large entropy bonus": ("entropy", {f"{ACTOR}.entropy_coeff": 1, f"{ACTOR}.optim.lr": 0.0003, STEPS: 35}),
    "one huge reward": (
        "grad_spike",
        {FLAW: "outlier", "data.shuffle": False, "algorithm.norm_adv_by_std_in_grpo": False, STEPS: 14},
    ),
    "a learning rate that grows too high": ("validation_drop", RISING_RATE),
}
ROLLED_BACK = RISING_RATE | {"health.action": "rollback", "trainer.save_freq": 2, "trainer.max_actor_ckpt_to_keep": 1}
SOUND: dict[str, tuple[str, dict[str, Any]]] = {
    "grpo": ("reverse", {STEPS: 60}),
    "grpo with the KL loss": ("sort", {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.ppo_mini_batch_size": 4}),
    "dr_grpo": (
        "sort",
        {"algorithm.norm_adv_by_std_in_grpo": False, f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum-norm"},
    ),
    "dapo": ("sort", {"algorithm.filter_groups.enable": True, "algorithm.filter_groups.max_num_gen_batches": 2}),
    "remax": ("reverse", {ESTIMATOR: "remax"}),
    "rloo with KL in the reward": ("sort", {ESTIMATOR: "rloo", "algorithm.use_kl_in_reward": True}),
    "ppo": ("reverse", {"critic.model.path": f"${{{MODEL}.path}}", "critic.optim.lr": 0.0003}),
    "lora": ("reverse", {f"{MODEL}.lora_rank": 8, f"{ACTOR}.optim.lr": 0.0005}),
    "partial rollouts": ("reverse", {"pipeline.partial_rollouts": True}),
}


def held_out(folder: Path) -> dict[int, float]:
    return {m["step"]: m[HELD_OUT_REWARD] for m in read_lines(folder / "metrics.jsonl") if HELD_OUT_REWARD in m}


def half_lost_at(rewards: dict[int, float]) -> int | None:
    """The first validation that is below halfway from the start to a clear best before it."""
    best = start = rewards[0]
    for step, reward in rewards.items():
        if (best := max(best, reward)) > start + 0.2 and reward < (start + best) / 2:
            return step
    return None


def judge(name: str, folder: Path, kind: str | None) -> bool:
    findings, rewards = read_lines(folder / "findings.jsonl"), held_out(folder)
    lost, alarms = half_lost_at(rewards), [finding["step"] for finding in findings if finding.get("collapse")]
    passed = kind in [finding["kind"] for finding in findings] if kind else not findings
    passed &= lost is None or min(alarms, default=lost) < lost
    found = ", ".join(f"{finding['kind']} at {finding['step']}" for finding in findings) or "nothing"
    print(
        f"{'ok  ' if passed else 'MISS'}  {name}: {found}; {_course(rewards)}" + f", half lost at {lost}" * bool(lost)
    )
    return passed


def _course(rewards: dict[int, float]) -> str:
    return f"held out {rewards[0]:.2f}, at best {max(rewards.values()):.2f}, in the end {rewards[max(rewards)]:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.health", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the runs go")
    parser.add_argument("--only", choices=["sick", "sound"])
    options = parser.parse_args()
    root, sick, sound = options.folder, SICK if options.only != "sound" else {}, SOUND if options.only != "sick" else {}
    tasks = {task: prepare(root / task, task=task) for task in (TASKS if sound else ["reverse"])}
    runs = {name: tasks["reverse"] | settings for name, (_, settings) in sick.items()}
    runs |= {"rolled back": tasks["reverse"] | ROLLED_BACK} if sick else {}
    for seed, (name, (task, settings)) in enumerate(sound.items()):
        runs[name] = tasks[task] | settings | {"trainer.seed": seed}
    folders = {name: root / name.replace(" ", "_") for name in runs}
    train_small_runs({folders[name]: settings for name, settings in runs.items()})

    passed = [judge(name, folders[name], kind) for name, (kind, _) in sick.items()]
    passed += [judge(name, folders[name], None) for name in sound]
    if sick:
        warned, rolled_back = held_out(folders["a learning rate that grows too high"]), held_out(folders["rolled back"])
        passed.append(rolled_back[max(rolled_back)] > max(warned.values()) - 0.1)
        print(f"{'ok  ' if passed[-1] else 'MISS'}  the last sick run under rollback: {_course(rolled_back)}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
