"""A step, a resume and a pipeline on two GPUs, over NCCL. The same tests run on two CPU workers, over gloo."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.workers import ReusableWorker, engine_weights, read_lines, samples, weights
from tests.trainer.test_run import assert_equals_plain_grpo

pytestmark = pytest.mark.parametrize(
    "kind", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu(count=2))]
)
LEARNING_RATE = 0.003


def final_weights(folder):
    return load_file(folder / "final/model.safetensors")


def distance(first, second):
    return float(torch.cat([(first[name] - second[name]).flatten() for name in first]).norm())


def test_two_sharded_steps_equal_a_plain_transformers_loop(run, model_path, kind):
    lines = assert_equals_plain_grpo(run, model_path("qwen3"), steps=2, workers=2, kind=kind)
    assert max(line["training/rollout_probs_diff_mean"] for line in lines) < 1e-4


def test_a_resumed_run_ends_where_the_unbroken_one_does(run, model_path, tmp_path, capsys, kind):
    settings = [
        f"model.path={model_path('qwen3')}",
        f"actor.optim.lr={LEARNING_RATE}",
        "trainer.total_training_steps=3",
        "trainer.save_freq=1",
    ]
    unbroken = run(*settings, workers=2, kind=kind, name="unbroken")
    shutil.copytree(unbroken, tmp_path / "resumed", ignore=shutil.ignore_patterns("final", "global_step_3"))
    resumed = run(*settings, workers=2, kind=kind, name="resumed")

    assert "Resuming from step 2" in capsys.readouterr().out
    responses = [[sample["response_ids"] for sample in samples(folder, 3)] for folder in (resumed, unbroken)]
    assert responses[0] == responses[1]
    # A GPU's backward pass does not repeat bit for bit, so the weights are compared with how far training moved them.
    start = load_file(f"{model_path('qwen3')}/model.safetensors")
    trained = final_weights(unbroken)
    assert distance(final_weights(resumed), trained) < 0.01 * distance(trained, start)


def test_a_pipeline_sends_the_trained_weights_to_the_other_device(run, group_of, model_path, kind):
    engine = group_of(1, kind, number=1)
    folder = run(
        f"model.path={model_path('qwen3')}",
        f"actor.optim.lr={LEARNING_RATE}",
        "trainer.total_training_steps=5",
        "pipeline.max_lag=1",
        kind=kind,
        engines=[engine],
    )

    lines = read_lines(folder / "metrics.jsonl")
    assert len(lines) == 5
    assert max(line["pipeline/lag_max"] for line in lines) == 1
    probes = [
        line["pipeline/probe_logprobs_diff_mean"] for line in lines if "pipeline/probe_logprobs_diff_mean" in line
    ]
    assert max(probes) < 1e-4
    groups = [group for step in range(1, 6) for group in {sample["group"] for sample in samples(folder, step)}]
    assert sorted(groups) == list(range(15))

    (trained,) = group_of(1, kind).call(ReusableWorker.run, weights)
    (received,) = engine.call(ReusableWorker.run, engine_weights)
    torch.testing.assert_close({name: received[name] for name in trained}, trained, atol=0, rtol=0)
    start = load_file(f"{model_path('qwen3')}/model.safetensors")
    assert distance(start, trained) > LEARNING_RATE
