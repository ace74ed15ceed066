"""The scripts that `make check-gpu` runs, here on the CPU."""

import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest

from benchmarks.random_models import SMALL
from benchmarks.workloads import SHAPES, WORKLOADS, write_model

pytestmark = pytest.mark.slow


def output_of(*command):
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_model_trained_from_scratch_learns_by_grpo():
    assert "a gain of 0.5: met" in output_of("benchmarks.from_scratch", "--device", "cpu")


def test_the_step_benchmark_runs_both_trainers_on_the_same_lengths():
    pytest.importorskip("trl", reason="make benchmark installs it")
    small = ["--workloads", "small", "--shapes", "small-qwen2", "--trl-tries", "continuous-batching"]
    output = output_of("benchmarks.step", *small, "--device", "cpu", "--dtype", "float32", "--steps", "1")
    assert "training in float32 and sampling in float32" in output
    workload = WORKLOADS["small"]
    assert f"| length {fmean(workload.lengths(8)):.1f} |" in output and "scaled up from 4 of 8" in output
    assert f"'completions/max_length': '{fmean(max(workload.lengths(4, step)) for step in (0, 1)):g}'" in output
    whole_batch = fmean(fmean(workload.lengths(8, step)) for step in (0, 1))
    assert f"'completions/mean_length': '{whole_batch:.4g}'" in output and "failed" not in output


def test_trl_batches_continuously_with_a_llama_in_bfloat16(tmp_path, monkeypatch):
    pytest.importorskip("trl", reason="make benchmark installs it")
    from benchmarks.trl_trials import TrlTrials

    monkeypatch.setitem(SHAPES, "llama", (SMALL | {"model_type": "llama"}, 64))
    workload, model = WORKLOADS["small"], write_model("llama", tmp_path / "model", "cpu")
    trials = TrlTrials(workload, model, workload.rows("llama", 2), "cpu", "bfloat16", tmp_path)
    assert trials.tune(["continuous-batching"]) > 0, trials.lines
    assert list(trials.lines) == ["TRL", "TRL, continuous-batching"]
