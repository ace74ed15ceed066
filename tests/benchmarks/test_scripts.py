"""The scripts that `make check-gpu` runs, here on the CPU."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest

from benchmarks.random_models import SMALL
from benchmarks.workloads import SHAPES, WORKLOADS, write_model
from rlcore.data.records import make_row
from tests.support.settings import write_rows

pytestmark = pytest.mark.slow


def output_of(*command):
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_model_trained_from_scratch_learns_by_grpo():
    assert "a gain of 0.5: met" in output_of("benchmarks.from_scratch", "--device", "cpu")


@pytest.mark.parametrize("has_data", [False, True])
def test_the_check_trains_the_recipe_and_summarizes_it(tmp_path, has_data):
    rows = [make_row("openai/gsm8k", f"What is {number} plus one?", str(number + 1)) for number in range(12)]
    data = ["--data", write_rows(tmp_path, rows)] if has_data else []
    output_of("benchmarks.check_gpu", "recipe", "--device", "cpu", "--summary", str(tmp_path / "summary.json"), *data)
    result = json.loads((tmp_path / "summary.json").read_text())["parts"]["recipe"]
    assert result["status"] == "passed"
    report = result["metrics"]
    assert report["prompts_per_step"] == 4
    assert [step["prompt_length/mean"] == 5 for step in report["steps"]] == [has_data] * 3
    assert min(step["seconds"]["step"]["roofline"] for step in report["steps"]) > 0
    assert set(report["peak_memory_gib"]) >= {"gen", "old_log_prob", "ref", "update_actor", "update_weights"}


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
