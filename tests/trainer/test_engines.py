"""vLLM and SGLang in whole runs."""

import os
import signal
import sys

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from rlcore.data.records import make_row
from rlcore.errors import UserError
from tests.support.engines import DEVICE, EXTERNAL, SIZES, on
from tests.support.modeling import plain
from tests.support.modeling.models import make_model, open_plain, save_model
from tests.support.processes import wait_until
from tests.support.settings import FLOAT32
from tests.support.workers import ReusableWorker, read_lines, samples

GAP = "training/rollout_probs_diff_mean"
EVERY_SPAN = [on(name, span, slow=span > 1) for name in EXTERNAL for span in (1, 2)]
FAST_CHANGE = ["rollout.temperature=0.7", "actor.optim.lr=0.003", "rollout.enforce_eager=true"]

# Loaded by every Python process of a launch. Every sync then sends the starting weights.
NO_SYNC = """
import sys
if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    from workers.rollout.external.engine import ExternalEngine
    load, first = ExternalEngine.load_weights, []
    async def load_the_first_again(self, buckets, version):
        if not first:
            first.extend(list(bucket) for bucket in buckets)
        await load(self, first, version)
    ExternalEngine.load_weights = load_the_first_again
"""


def engine_settings(engine):
    name, span = engine[:2]
    return [f"rollout.name={name}", f"rollout.tensor_model_parallel_size={span}", *FAST_CHANGE]


def launch(launcher, model_path, engine, *overrides, status=0):
    place = [f"trainer.device={DEVICE}", f"trainer.n_gpus_per_node={engine[1]}"]
    settings = [f"model.path={model_path('qwen3', **SIZES)}", "trainer.total_training_steps=3", *FLOAT32]
    return launcher.run(*settings, *place, *engine_settings(engine), *overrides, status=status)


@pytest.fixture
def run_on(run, group_of, model_path):
    """The whole driver, on shared workers, whose engines end with the test."""
    used = set()

    def run_on(engine, *overrides, architecture="qwen3", config=(), workers=None, **options):
        used.add(workers := workers or engine[1])
        path = model_path(architecture, **SIZES | dict(config))
        return run(f"model.path={path}", *engine_settings(engine), *overrides, workers=workers, kind=DEVICE, **options)

    yield run_on
    for workers in used:
        group_of(workers, DEVICE).call(ReusableWorker.unload)


@pytest.mark.parametrize("engine", EVERY_SPAN)
def test_engine_and_trainer_agree_at_every_step(launcher, model_path, tmp_path, engine):
    output = launch(launcher, model_path, engine, "rollout.checkpoint_engine.update_weights_bucket_megabytes=0.1")
    assert f"Engine      {engine[0]}, " in output
    gaps = [line[GAP] for line in read_lines(tmp_path / "run/metrics.jsonl")]
    assert len(gaps) == 3 and max(gaps) < 1e-3
    start, last = open_plain(model_path("qwen3", **SIZES)), samples(tmp_path / "run", 3)
    moved = [
        plain.logprobs(start, s["prompt_ids"], s["response_ids"]).exp() - torch.tensor(s["logprobs"]).exp()
        for s in last
    ]
    assert torch.cat(moved).abs().mean() > 1e-2  # so an engine with the starting weights would not have passed
    assert len({tuple(sample["response_ids"]) for sample in samples(tmp_path / "run")}) > 56  # of 8 x 8
    launcher.assert_no_process_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("engine", [on(name) for name in EXTERNAL])
def test_with_the_sync_off_they_disagree_and_the_run_stops(launcher, model_path, tmp_path, engine):
    (tmp_path / "hook").mkdir()
    (tmp_path / "hook/sitecustomize.py").write_text(NO_SYNC)
    launcher.environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path / "hook"), *sys.path])
    output = launch(launcher, model_path, engine, status=3)
    assert "at step 2" in output and f"not reaching {engine[0]}" in output and "Traceback" not in output
    assert [line[GAP] < 1e-3 for line in read_lines(tmp_path / "run/metrics.jsonl")] == [True]
    launcher.assert_no_process_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("engine", [on(name, 2) for name in EXTERNAL])
def test_no_process_of_an_engine_outlives_a_killed_driver(launcher, model_path, tmp_path, engine):
    settings = [f"model.path={model_path('qwen3', **SIZES)}", f"trainer.device={DEVICE}", "trainer.n_gpus_per_node=2"]
    driver = launcher.start(*settings, *engine_settings(engine), "trainer.total_training_steps=1000")
    assert wait_until(lambda: (tmp_path / "run/rollouts/1.jsonl").exists(), 400)
    driver.send_signal(signal.SIGKILL)
    launcher.finish(driver, -signal.SIGKILL)
    launcher.assert_no_process_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("engine", [on(name) for name in EXTERNAL])
@pytest.mark.parametrize("replays", [True, False])
def test_lora_truncation_a_penalty_and_offload_together_trip_no_guard(run_on, engine, replays):
    """On two workers with an engine each, so that the shards are gathered for engines that do not span them."""
    if DEVICE == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    shaped = ["rollout.top_p=0.8", "rollout.repetition_penalty=1.3", "model.lora_rank=4", "actor.optim.lr=0.02"]
    shaped += ["rollout.top_k=20", f"rollout.replay_sampling={replays}", "algorithm.adv_estimator=remax"]
    offload = ["actor.fsdp_config.param_offload=true", "actor.fsdp_config.optimizer_offload=true"]
    folder = run_on(engine, *shaped, *offload, "trainer.total_training_steps=3", workers=2)
    assert max(line[GAP] for line in read_lines(folder / "metrics.jsonl")) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("engine", [on(name) for name in EXTERNAL])
def test_an_engine_that_stays_awake_gets_new_weights(run_on, engine):
    settings = ["rollout.free_cache_engine=false", "model.fp32_output_layer=true", "trainer.total_training_steps=3"]
    assert (
        max(line[GAP] for line in read_lines(run_on(engine, *settings, architecture="llama") / "metrics.jsonl")) < 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("engine", [on("vllm", 2)])
def test_a_vocabulary_too_small_to_reach_the_second_rank_trains(run_on, tmp_path, engine):
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *"0123456789+-= abc"])}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(vocabulary, [])), pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    path = save_model(tmp_path / "small", make_model("qwen3", **SIZES | {"vocab_size": 20}), tokenizer)
    rows = [make_row("arithmetic", f"{i}+1=", str(i + 1), chat=False, index=i) for i in range(6)]
    folder = run_on(engine, f"model.path={path}", "trainer.total_training_steps=3", rows=rows)
    assert [line[GAP] < 1e-3 for line in read_lines(folder / "metrics.jsonl")] == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize("engine", [on(name) for name in EXTERNAL])
def test_an_option_that_the_engine_lacks_or_refuses_is_named(run_on, engine):
    options = f"rollout.engine_kwargs.{engine[0]}"
    with pytest.raises(UserError, match=rf"{options}\.kv_cache_dtyp is not an option.* Did you mean kv_cache_dtype\?"):
        run_on(engine, f"{options}.kv_cache_dtyp=auto")
    with pytest.raises(UserError, match=rf"{engine[0]} did not start.*no_such_format"):
        run_on(engine, f"{options}.load_format=no_such_format")


@pytest.mark.slow
@pytest.mark.parametrize("engine", [on(name) for name in EXTERNAL])
def test_a_killed_engine_is_replaced_and_gets_the_checkpoints_weights(launcher, model_path, tmp_path, engine):
    settings = [f"model.path={model_path('qwen3', **SIZES)}", f"trainer.device={DEVICE}", "trainer.n_gpus_per_node=1"]
    steps = ["trainer.total_training_steps=12", "trainer.save_freq=2", "actor.optim.lr=0.0005"]
    driver = launcher.start(*settings, *FLOAT32, *engine_settings(engine), *steps)
    assert wait_until((tmp_path / "run/global_step_2").exists, 400)
    next(p for p in launcher.survivors() if p.name().startswith(("VLLM::EngineCor", "sglang::schedul"))).kill()
    output = launcher.finish(driver)
    assert f"{engine[0]} died" in output and "Restart 1 of 2, from step" in output
    assert [line[GAP] < 1e-3 for line in read_lines(tmp_path / "run/metrics.jsonl")] == [True] * 12
    launcher.assert_no_process_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("engine", [on("vllm", 1), on("sglang", 2)])
def test_a_pipelined_engine_takes_weights_in_flight(launcher, model_path, tmp_path, engine):
    split = ["actor_rollout_ref.hybrid_engine=false", f"trainer.n_gpus_per_node={engine[1] + 1}"]
    launch(launcher, model_path, engine, *split, "trainer.total_training_steps=6", "data.max_response_length=150")
    lines, run = read_lines(tmp_path / "run/metrics.jsonl"), tmp_path / "run"
    assert max(line["pipeline/lag_max"] for line in lines) == 2
    assert [line["pipeline/probe_logprobs_diff_mean"] < 1e-3 for line in lines[:3]] == [True] * 3
    assert any(len(set(sample["weight_versions"])) > 1 for step in range(1, 7) for sample in samples(run, step))
    launcher.assert_no_process_is_left()
