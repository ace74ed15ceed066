"""Whole launches, with real Ray and one worker on a simulated GPU. They are no GPU runs, and compute no values."""

import sys
from pathlib import Path

import pytest

from tests.support.modeling.models import make_tokenizer
from tests.support.modeling.shapes import save_config
from tests.support.settings import spell_out
from tests.support.simulated_gpu.process import unavailable_because
from tests.support.workers import read_lines

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(unavailable_because()), reason=str(unavailable_because()))]


def launch(launcher, gib, *overrides, status=0):
    launcher.environment["PYTHONPATH"] = str(Path(__file__).parents[3])
    arguments = spell_out([*launcher.settings, "trainer.device=cuda", *overrides])
    command = [sys.executable, "-m", "tests.support.simulated_gpu.launch", str(gib), *arguments]
    return launcher.finish(launcher.spawn(*command), status)


@pytest.mark.parametrize(("name", "gib"), [("qwen2.5-7b", 23.5), ("qwen2.5-72b", 79.1)])
def test_a_run_that_cannot_fit_is_refused_before_any_weights_load(launcher, tmp_path, name, gib):
    path = save_config(tmp_path / name, name)  # which has no weights to load
    make_tokenizer().save_pretrained(path)
    output = launch(launcher, gib, f"model.path={path}", status=2)
    assert "The run does not fit: the actor's update needs" in output and "trainer.estimate" in output


def test_a_run_prints_its_plan_and_logs_each_peak_beside_it(launcher, tmp_path):
    # Every number that comes back from the simulated GPU is 1, the gap to the engine included.
    output = launch(launcher, 23.5, "actor.use_kl_loss=true", "rollout.max_logprob_gap=2")
    print(output)
    assert "GPU peaks   at most" in output and "Host memory" in output
    last = read_lines(tmp_path / "run/metrics.jsonl")[-1]
    for phase in ("gen", "ref", "update_actor", "update_weights"):
        assert 1 < last[f"perf/peak_memory_gb/{phase}"] <= last[f"perf/planned_memory_gb/{phase}"]
