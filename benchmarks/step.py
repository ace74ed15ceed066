"""Times training steps beside the device's floor and beside peers, on one device. Exits 1 on a missed target."""

import argparse
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch

from benchmarks import peers
from benchmarks.launch import in_new_process
from benchmarks.trl_trials import TRIES, TrlTrials
from benchmarks.workloads import SHAPES, WORKLOADS, write_model
from workers.cluster.allocator import HUGE_PAGES
from workers.memory.device import GIB
from workers.model.loading import compute_type

ON_A_GPU = ["uniform", "long-prompt", "long-tail", "run-1", "run-3"]
MEMORY_CAPS = {"run-1": 80e9 / GIB, "run-3": 24e9 / GIB}
PHASES = ["gen", "old_log_prob", "ref", "update_actor", "update_weights", "step"]
_TYPE_KEYS = [f"actor_rollout_ref.{role}.dtype" for role in ("actor.fsdp_config", "ref.fsdp_config", "rollout")]
Check = tuple[str, float, float | None, float | None]  # a figure, with the least and the most that it may be on a GPU


def _compute_type(wanted: str, device: str) -> str:
    return str(compute_type(wanted, torch.device(device))).removeprefix("torch.")


_HELD: list[torch.Tensor] = []


def _hold_all_but(gib: float) -> None:
    _HELD.append(torch.empty(max(torch.cuda.mem_get_info()[0] - int(gib * GIB), 0), dtype=torch.uint8, device="cuda"))


@contextmanager
def memory_cap(gib: float | None) -> Iterator[None]:
    """Another process holds the rest of the card."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        if gib:
            process.submit(_hold_all_but, gib).result()
        yield


def print_phases(title: str, typical: Callable[[str], float]) -> None:
    print(f"\n{title}\n  {'seconds':<22}{'taken':>9}{'floor':>9}{'times':>7}")
    for phase in (phase for phase in PHASES if typical(f"timing_s/{phase}")):
        taken, floor = typical(f"timing_s/{phase}"), typical(f"perf/floor_s/{phase}")
        print(f"  {phase:<22}{taken:9.2f}{floor:9.2f}{taken / floor:7.2f}", flush=True)


def measure(name: str, shape: str | None, model: str, options: argparse.Namespace, dtype: str) -> list[Check]:
    workload, device = WORKLOADS[name], options.device
    rows = workload.rows(shape, options.steps + 1)
    settings = {"trainer.device": device} | dict.fromkeys(_TYPE_KEYS, dtype)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with memory_cap(MEMORY_CAPS.get(name) if device == "cuda" else None):
            launched = time.time()
            first, *steps = workload.train(model, rows, folder, settings)
        for line in (first, *steps):  # a user waits for this too
            line["timing_s/step"] += line["timing_s/write_samples"]
        start_up = (folder / "run/rollouts/1.jsonl").stat().st_mtime - first["timing_s/step"] - launched

        def typical(metric: str) -> float:
            return median(step.get(metric, 0) for step in steps)

        print_phases(f"{name}, {shape or model}, on {device} in {dtype}", typical)  # before a peer can fail
        arguments = workload, model, rows, device, dtype
        trl = TrlTrials(*arguments, folder)
        best_trl = trl.tune(options.trl_tries)
        with_allocator = trl.time_with_allocator() if device == "cpu" else None
        plain_gap = in_new_process(peers.transformers_gap, *arguments)
        vllm = in_new_process(peers.time_vllm, workload, model, rows, dtype) if find_spec("vllm") else None

    lines = trl.lines | {"vLLM, generation": f"{vllm:9.2f}" if vllm else "not installed"}
    print(f"\n{name}, the peers' seconds", *(f"  {label:<31}{text}" for label, text in lines.items()), "", sep="\n")
    step = typical("timing_s/step")
    changing = typical("timing_s/update_weights") + typical("timing_s/sleep")
    gap, most_gap = typical("training/rollout_probs_diff_mean"), 1.25 * plain_gap
    is_timed = name != "run-3"  # which only has to fit
    return [
        ("times the floor", step / typical("perf/floor_s/step"), None, 1.5 if is_timed else None),
        ("times as fast as TRL", best_trl / step, 5 if is_timed else None, None),
        *([("the same, with that allocator", with_allocator / step, None, None)] if with_allocator else []),
        ("share spent changing sides", changing / step, None, 0.03 if is_timed else None),
        ("seconds to the first step", start_up, None, 60),
        ("transformers' gap to itself", plain_gap, None, None),
        ("the engine's gap", gap, None, most_gap),
    ]


def report(name: str, checks: list[Check], device: str) -> bool:
    all_met = True
    for label, value, least, most in checks:
        if device == "cpu":
            least, most = 3 if (name, label) == ("quickstart", "times as fast as TRL") else None, None
        met = (least is None or value >= least) and (most is None or value <= most)
        verdict = "met" if met else "NOT MEASURED" if math.isnan(value) else "MISSED"
        bound = f"at least {least:.3g}" if least is not None else f"at most {most:.3g}" if most is not None else None
        target = f"  target {bound}: {verdict}" if bound else ""
        print(f"  {label:<31}{value:9.3g}{target}", flush=True)
        all_met &= met
    return all_met


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, help="default: quickstart on a CPU, and the first five on a GPU"
    )
    parser.add_argument(
        "--shapes",
        nargs="+",
        choices=SHAPES,
        default=["qwen3-1.7b", "qwen2.5-1.5b"],
        help="of the random models, for every workload but quickstart (default: the first two)",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16",
        help="the compute type of the trainer and its peers (default: bfloat16 where the device has it)",
    )
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one that is not (default: 2)")
    parser.add_argument(
        "--trl-tries",
        nargs="*",
        choices=TRIES,
        default=[*TRIES],
        help="changes to TRL's defaults, each kept if faster. no-autocast is for bfloat16 (default: all of them)",
    )
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps is at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, and torch sees no GPU")
    if not find_spec("trl"):
        parser.error("TRL is not installed. `make benchmark` installs it")
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
    os.environ |= HUGE_PAGES | dict(os.environ)  # the peers get huge pages, as the trainer's workers do

    names = options.workloads or (ON_A_GPU if options.device == "cuda" else ["quickstart"])
    dtype, met = in_new_process(_compute_type, options.dtype, options.device), []
    for shape in [None, *options.shapes]:
        if chosen := [name for name in names if (name == "quickstart") == (shape is None)]:
            with tempfile.TemporaryDirectory() as folder:
                model = in_new_process(write_model, shape, Path(folder), options.device)
                met += [report(name, measure(name, shape, model, options, dtype), options.device) for name in chosen]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
