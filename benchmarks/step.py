"""Times training steps beside the device's roofline and beside peers, on one device. Exits 1 on a missed target."""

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
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import peers
from benchmarks.launch import in_new_process, write_json
from benchmarks.trl_trials import TRIES, TrlTrials
from benchmarks.workloads import SHAPES, WORKLOADS, write_model
from workers.cluster.allocator import HUGE_PAGES
from workers.memory.device import GIB
from workers.model.loading import compute_type

ON_A_GPU = ["uniform", "long-prompt", "long-tail", "run-1", "run-3"]
MEMORY_CAPS = {"run-1": 80e9 / GIB, "run-3": 24e9 / GIB}
PEERS = ["trl", "vllm"]
PHASES = ["gen", "old_log_prob", "ref", "update_actor", "update_weights", "step"]
_TYPE_KEYS = [f"actor_rollout_ref.{role}.dtype" for role in ("actor.fsdp_config", "ref.fsdp_config", "rollout")]
Check = tuple[str, float, float | None, float | None]  # a metric, with the least and the most that it may be on a GPU


@dataclass(frozen=True)
class Measurement:
    seconds: dict[str, dict[str, float]]  # each phase's measured time and its roofline
    peers: dict[str, str]  # each peer's time or error, by its label
    checks: list[Check]


def _compute_type(wanted: str, device: str) -> str:
    return str(compute_type(wanted, torch.device(device))).removeprefix("torch.")


_HELD: list[torch.Tensor] = []


def _hold_all_but(gib: float) -> None:
    _HELD.append(torch.empty(max(torch.cuda.mem_get_info()[0] - int(gib * GIB), 0), dtype=torch.uint8, device="cuda"))


@contextmanager
def memory_cap(gib: float | None) -> Iterator[None]:
    """Another process holds the rest of the GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        if gib:
            process.submit(_hold_all_but, gib).result()
        yield


def phase_seconds(typical: Callable[[str], float]) -> dict[str, dict[str, float]]:
    return {
        phase: {"measured": typical(f"timing_s/{phase}"), "roofline": typical(f"perf/floor_s/{phase}")}
        for phase in PHASES
        if typical(f"timing_s/{phase}")
    }


def print_phases(title: str, seconds: dict[str, dict[str, float]]) -> None:
    print(f"\n{title}\n  {'seconds':<22}{'taken':>9}{'roofline':>9}{'times':>7}")
    for phase, times in seconds.items():
        taken = times["measured"]
        roofline = times["roofline"]
        print(f"  {phase:<22}{taken:9.2f}{roofline:9.2f}{taken / roofline:7.2f}", flush=True)


def measure(name: str, shape: str | None, model: str, options: argparse.Namespace, dtype: str) -> Measurement:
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

        seconds = phase_seconds(typical)
        print_phases(f"{name}, {shape or model}, on {device} in {dtype}", seconds)  # before a peer can fail
        arguments = workload, model, rows, device, dtype
        trl = TrlTrials(*arguments, folder)
        has_trl = "trl" in options.peers
        best_trl = trl.tune(options.trl_tries) if has_trl else math.nan
        with_allocator = trl.time_with_allocator() if has_trl and device == "cpu" else None
        plain_gap = in_new_process(peers.transformers_gap, *arguments)
        lines = dict(trl.lines)
        if "vllm" in options.peers:
            vllm = in_new_process(peers.time_vllm, workload, model, rows, dtype) if find_spec("vllm") else None
            lines["vLLM, generation"] = f"{vllm:9.2f}" if vllm else "not installed"

    if lines:
        print(f"\n{name}, the peers' seconds", *(f"  {label:<31}{text}" for label, text in lines.items()), sep="\n")
    print()
    step = typical("timing_s/step")
    changing = typical("timing_s/update_weights") + typical("timing_s/sleep")
    gap, most_gap = typical("training/rollout_probs_diff_mean"), 1.25 * plain_gap
    is_timed = name != "run-3"  # which only has to fit
    checks: list[Check] = [
        ("times the roofline", step / typical("perf/floor_s/step"), None, 1.5 if is_timed else None),
        *([("times as fast as TRL", best_trl / step, 5 if is_timed else None, None)] if has_trl else []),
        *([("the same, with that allocator", with_allocator / step, None, None)] if with_allocator else []),
        ("share in weight sync and sleep", changing / step, None, 0.03 if is_timed else None),
        ("seconds to the first step", start_up, None, 60),
        ("transformers' gap to itself", plain_gap, None, None),
        ("the engine's gap", gap, None, most_gap),
    ]
    return Measurement(seconds, {label: text.strip() for label, text in lines.items()}, checks)


def report(name: str, checks: list[Check], device: str) -> dict[str, dict[str, Any]]:
    """Prints each metric beside its target. Returns the same, by the metric's label."""
    results = {}
    for label, value, least, most in checks:
        if device == "cpu":
            least, most = 3 if (name, label) == ("quickstart", "times as fast as TRL") else None, None
        met = (least is None or value >= least) and (most is None or value <= most)
        verdict = "met" if met else "NOT MEASURED" if math.isnan(value) else "MISSED"
        bound = f"at least {least:.3g}" if least is not None else f"at most {most:.3g}" if most is not None else None
        target = f"  target {bound}: {verdict}" if bound else ""
        print(f"  {label:<31}{value:9.3g}{target}", flush=True)
        results[label] = {"value": None if math.isnan(value) else value, "target": bound, "met": met if bound else None}
    return results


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
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="those to time (default: both)")
    parser.add_argument("--ignore-targets", action="store_true", help="report a missed target, and still exit 0")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps is at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, and torch sees no GPU")
    if "trl" in options.peers and not find_spec("trl"):
        parser.error("TRL is not installed. `make benchmark` installs it, and --peers can leave it out")
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
    os.environ |= HUGE_PAGES | dict(os.environ)  # the peers get huge pages, as the trainer's workers do

    names = options.workloads or (ON_A_GPU if options.device == "cuda" else ["quickstart"])
    dtype = in_new_process(_compute_type, options.dtype, options.device)
    results = []
    missed = False
    for shape in [None, *options.shapes]:
        if chosen := [name for name in names if (name == "quickstart") == (shape is None)]:
            with tempfile.TemporaryDirectory() as folder:
                model = in_new_process(write_model, shape, Path(folder), options.device)
                for name in chosen:
                    measurement = measure(name, shape, model, options, dtype)
                    targets = report(name, measurement.checks, options.device)
                    missed |= any(target["met"] is False for target in targets.values())
                    result = {
                        "workload": name,
                        "model": shape or model,
                        "dtype": dtype,
                        "seconds": measurement.seconds,
                        "peers": measurement.peers,
                        "targets": targets,
                    }
                    results.append(result)
                    if options.json:
                        write_json(options.json, results)
    sys.exit(1 if missed and not options.ignore_targets else 0)


if __name__ == "__main__":
    main()
