"""An update or a generation step that runs out of memory is tried again, in smaller pieces."""

import pytest
import torch
from safetensors.torch import load_file

from rlcore.errors import UserError
from tests.support.workers import ReusableWorker, read_lines, samples
from workers.roles.worker import Worker

STEPS = ["actor.optim.lr=0.003", "trainer.total_training_steps=2", "actor.ppo_max_token_len_per_gpu=128"]


def limit_memory(worker, most_tokens, when):
    """On the last rank, the second layer refuses what is larger, unless it is recomputed and `when` allows that."""

    def refuse(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def check(_, inputs, output):
        fits = inputs[0].shape[1] <= most_tokens or (
            when == "kept" and worker.trainer.trained["actor"].budget.size.recomputed_layers
        )
        if not fits and output.requires_grad:
            output.register_hook(refuse) if when == "backward" else refuse()

    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        worker.trainer.actor.model.model.layers[1 if when != "backward" else 0].mlp.register_forward_hook(check)


def limited(monkeypatch, group, *limit, change=limit_memory):
    call = group.call

    def limiting(method, *arguments):
        if method is Worker.describe:
            call(ReusableWorker.run, change, *limit)
        return call(method, *arguments)

    monkeypatch.setattr(group, "call", limiting)


@pytest.mark.parametrize(
    ("workers", "shards", "most_tokens", "when"),
    [
        (1, -1, 40, "forward"),
        (2, -1, 30, "forward"),
        (2, -1, 30, "backward"),
        (2, 1, 30, "backward"),
        (2, -1, 3, "kept"),
    ],
)
def test_the_result_is_the_same(run, group_of, monkeypatch, capsys, workers, shards, most_tokens, when):
    settings = [*STEPS, f"actor.fsdp_config.fsdp_size={shards}"]
    roomy = run(*settings, workers=workers, name="roomy")
    limited(monkeypatch, group_of(workers), most_tokens, when)
    tight = run(*settings, workers=workers)
    output = capsys.readouterr().out
    assert "ran out of memory. It continues in micro-batches of up to 64 tokens" in output
    assert ("tokens, with recomputation of 2 layers" in output) == (when == "kept")
    torch.testing.assert_close(*(load_file(f / "final/model.safetensors") for f in (roomy, tight)), atol=2e-5, rtol=0)


def test_a_sequence_that_cannot_fit_ends_the_run_with_the_remedy(run, group_of, monkeypatch):
    limited(monkeypatch, group_of(2), 3, "forward")
    with pytest.raises(UserError, match=r"on one sequence of \d+ tokens, even with recomputation"):
        run(*STEPS, workers=2)


def fail_one_prefill(worker):
    runner = worker.generator.engine.core.runner

    def fail_once(*_, **__):
        del runner.prefill
        raise torch.OutOfMemoryError("CUDA out of memory")

    runner.prefill = fail_once


def test_generation_that_runs_out_warns_once_and_draws_the_same_samples(run, group_of, monkeypatch, capsys):
    roomy = run(*STEPS, name="roomy")
    limited(monkeypatch, group_of(1), change=fail_one_prefill)
    tight = run(*STEPS)
    assert capsys.readouterr().out.count("Warning: generation ran out of memory") == 1
    assert [line["perf/generation_out_of_memory"] for line in read_lines(tight / "metrics.jsonl")] == [1, 1]
    assert [s["response_ids"] for s in samples(tight, 2)] == [s["response_ids"] for s in samples(roomy, 2)]
