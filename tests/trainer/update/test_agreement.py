"""The guard on the gap between the engine and the trainer, and what the plan says of engines."""

import re
import tomllib
from pathlib import Path

import pytest

from rlcore.errors import RunStopped, UserError
from rlcore.settings.engines import TESTED_VERSIONS
from tests.support.settings import FLOAT32, launch_of, settings_of
from tests.support.workers import read_lines, stale_engine
from trainer.plan import engine as plan_engine
from trainer.plan.describe import check_sharding, describe_plan
from trainer.update.agreement import AgreementGuard

GAP = "training/rollout_logprobs_diff_mean"
STEPS = ["actor.optim.lr=0.01", "trainer.total_training_steps=3"]


def rollout_of(*overrides):
    return settings_of(*(f"rollout.{text}" for text in overrides)).actor_rollout_ref.rollout


def test_an_engine_with_old_weights_stops_the_run_before_it_trains_on_them(run, group_of, monkeypatch, tmp_path):
    stale_engine(monkeypatch, group_of(1))
    with pytest.raises(RunStopped, match=r"(?s)at step 2.*They agreed at first"):
        run(*STEPS)
    assert len(read_lines(tmp_path / "run/metrics.jsonl")) == 1 and not (tmp_path / "run/final").exists()


@pytest.mark.parametrize(
    "sound",
    [
        "rollout.top_p=0.8 rollout.repetition_penalty=1.5 rollout.temperature=0.7",
        "algorithm.rollout_correction.bypass_mode=true actor.ppo_mini_batch_size=1",  # later updates drift, rightly
        "algorithm.cut_off.mask=true data.max_response_length=1",
    ],
)
def test_a_sound_run_does_not_trip_it(run, sound):
    assert (run(*STEPS, *sound.split()) / "final").exists()


@pytest.mark.parametrize(
    ("overrides", "passes", "stops", "words"),
    [
        (FLOAT32, 0.005, 0.02, "never agreed"),
        ([], 0.1, 0.5, "never agreed"),
        (["rollout.max_logprob_gap=2", "rollout.name=vllm"], 1, 3, "rollout.name=native"),
        ([], 0, float("nan"), "not finite"),
    ],
)
def test_the_limit_follows_the_types(overrides, passes, stops, words):
    settings = settings_of(*overrides).actor_rollout_ref
    AgreementGuard(settings).check(1, {GAP: passes})
    with pytest.raises(RunStopped, match=words):
        AgreementGuard(settings).check(1, {GAP: stops})


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("name=vllm tensor_model_parallel_size=2", "Engine      vllm, each across 2 workers"),
        ("name=sglang tensor_model_parallel_size=8", "each across 4 workers, and not 8"),
        ("name=native tensor_model_parallel_size=2", "native, one on each worker\n"),
        ("name=vllm engine_kwargs.sglang.page_size=4", "No effect, since the engine is vllm"),
        ("name=vllm engine_kwargs.vllm.swap_space=4", "No effect, since the supported engines have no such option"),
        ("name=native", "Memory      the least offload that fits is picked at start-up\n  Attention   flash-attn"),
    ],
)
def test_the_plan_tells_of_the_engine(overrides, words):
    given = [f"rollout.{text}" for text in overrides.split()]
    assert words in describe_plan(launch_of(*given, "trainer.n_gpus_per_node=4", "trainer.nnodes=2"))


def test_what_an_engine_cannot_do_is_refused_before_it_starts():
    with pytest.raises(UserError, match="is 2, which does not divide the number of workers, 3"):
        check_sharding(settings_of("rollout.name=vllm", "rollout.tensor_model_parallel_size=2"), 3)
    heads = type("Config", (), {"num_attention_heads": 12, "num_key_value_heads": 2})
    plan_engine.check_heads(rollout_of("name=vllm", "tensor_model_parallel_size=4"), 4, heads)
    with pytest.raises(UserError, match="12 attention heads with 2 key-value heads"):
        plan_engine.check_heads(rollout_of("name=vllm", "tensor_model_parallel_size=3"), 3, heads)
    with pytest.raises(UserError, match=r"engine_kwargs\.vllm\.logprobs_mode cannot be set"):
        rollout_of("name=vllm", "engine_kwargs.vllm.logprobs_mode=raw_logprobs")
    with pytest.raises(UserError, match="the most that vLLM takes"):
        rollout_of("name=vllm", "val_kwargs.temperature=2.5")
    with pytest.raises(UserError, match="the most that SGLang takes"):
        rollout_of("name=sglang", "repetition_penalty=2.5")
    assert rollout_of("name=sglang", "engine_kwargs.sglang.attention_backend=null").engine_options == {}


@pytest.mark.parametrize("name", TESTED_VERSIONS)
def test_a_missing_engine_is_named_with_its_install_command(monkeypatch, name):
    monkeypatch.setattr("sys.path", [])
    with pytest.raises(UserError, match=rf"make install ENGINE={name}.*actor_rollout_ref\.rollout\.name=native"):
        plan_engine.require_engine(rollout_of(f"name={name}"))


@pytest.mark.parametrize(("name", "version"), TESTED_VERSIONS.items())
def test_the_extras_constraints_and_docs_have_the_tested_version(name, version):
    root = Path(__file__).parents[3]
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras[name] == [f"{name}=={version}"]
    assert f"{name}=={version}" in (root / f"constraints/{name}.txt").read_text().split()
    assert re.search(rf"\| `{name}` \| {version} \|", (root / "docs/engines.md").read_text())
