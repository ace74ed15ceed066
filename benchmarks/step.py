"""Times a training step beside TRL's GRPOTrainer, on one device and in one compute type. Exits 1 on a missed target."""

import argparse
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import noise_reward
from benchmarks.launch import train
from benchmarks.trl_step import time_trl
from benchmarks.workloads import WORKLOADS, Workload
from rlcore.data.files import write_splits
from workers.model.loading import compute_type


def time_rlcore(
    workload: Workload, model: str, rows: list[dict[str, Any]], device: str, dtype: str, folder: Path
) -> list[dict[str, float]]:
    (data,) = write_splits(str(folder), {"train": rows})
    roles = {
        "model.path": model,
        "rollout.n": workload.samples,
        "rollout.ignore_eos": True,
        "rollout.dtype": dtype,
        "actor.fsdp_config.dtype": dtype,
        "ref.fsdp_config.dtype": dtype,
        "actor.ppo_mini_batch_size": workload.prompts,
        "actor.use_kl_loss": True,
        "actor.kl_loss_coef": workload.kl_coefficient,
    }
    settings = {f"actor_rollout_ref.{key}": value for key, value in roles.items()} | {
        "data.train_files": data,
        "data.shuffle": False,
        "data.train_batch_size": workload.prompts,
        "data.max_prompt_length": workload.prompt_tokens,
        "data.max_response_length": workload.response_tokens,
        "custom_reward_function.path": noise_reward.__file__,
        "trainer.total_epochs": 1,
        "trainer.device": device,
        "trainer.n_gpus_per_node": 1,
    }
    return train(folder / "run", settings)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that nothing it allocated is still on the device for the next measurement."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _compute_type(device: str) -> str:
    return str(compute_type("bfloat16", torch.device(device))).removeprefix("torch.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="smollm2-135m")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that is not (default: 3)")
    parser.add_argument("--trl-no-recompute", action="store_true", help="also time TRL with recomputation off")
    options = parser.parse_args()
    workload, device = WORKLOADS[options.workload], options.device
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    with tempfile.TemporaryDirectory() as name:
        folder, dtype = Path(name), in_new_process(_compute_type, device)
        model, rows = in_new_process(workload.prepare, folder, device, options.steps + 1)
        ours = time_rlcore(workload, model, rows, device, dtype, folder)[1:]
        seconds = {"rlcore": [step["timing_s/step"] for step in ours]}
        for label, recompute in [("TRL", True), ("TRL, no recomputation", False)][: 1 + options.trl_no_recompute]:
            seconds[label] = in_new_process(time_trl, workload, model, rows, device, dtype, recompute, folder)[1:]

    speedup = {label: median(times) / median(seconds["rlcore"]) for label, times in seconds.items()}
    print(f"\n{options.workload} on {device} in {dtype}, seconds a step:")
    for label, times in seconds.items():
        each = ", ".join(f"{time:.1f}" for time in times)
        print(f"  {label:<22} median {median(times):6.1f}  ({each})  {speedup[label]:.2f}x")
    phases = [key for key in ours[0] if key.startswith("timing_s/") and key != "timing_s/step"]
    print("  rlcore's phases:", ", ".join(f"{key[9:]} {median(step[key] for step in ours):.1f}" for key in phases))
    if workload.target is not None:
        met = speedup["TRL"] >= workload.target
        print(f"Target, {workload.target:g} times as fast as TRL: {'met' if met else 'missed'}")
        sys.exit(not met)


if __name__ == "__main__":
    main()
