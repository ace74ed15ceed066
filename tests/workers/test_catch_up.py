"""A rank that runs out of memory still issues every collective of the mini-batch, on real FSDP2 ranks."""

import random
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from rlcore.algorithms.objective import CriticObjective
from rlcore.errors import UserError
from rlcore.settings.schema.roles import CriticSettings
from tests.support.failing_passes import FailingAllocator
from tests.support.modeling.models import save_model
from tests.support.workers import ReusableWorker, gradients
from tests.workers.test_fsdp import (
    OBJECTIVE,
    ROWS,
    assert_gradient_is_plain,
    keep,
    load,
    mini_batch,
    plain_gradients,
    rows_of,
)
from workers.cluster.devices import Devices
from workers.cluster.group import WorkerGroup
from workers.cluster.pool import ResourcePool
from workers.memory.planning.sizes import Kept
from workers.roles.trainer import Trainer

ONE_ROW_A_PASS = "actor.ppo_max_token_len_per_gpu=1"
REPLICAS = "actor.fsdp_config.fsdp_size=1"
RECOMPUTED = "model.enable_gradient_checkpointing=true"


@dataclass
class Attempt:
    """What one rank saw of a backward call."""

    out_of_memory: bool
    collectives: list
    allocations_before: list
    allocations: int


def attempt(worker, batch, objective, role, failing):
    """Two passes on each rank, after a scoring pass as in a run. `failing` maps a rank to the allocation that fails."""
    rank, model = dist.get_rank(), worker.models.sharded[role]
    rows = batch.select([2 * rank, 2 * rank + 1])
    model.model.zero_grad()
    model.score(rows.select([0]), 1)
    with FailingAllocator(failing.get(rank)).watching(model) as seen:
        result = worker.trainer.backward(rows, objective, role)
    return Attempt(result.out_of_memory, seen.collectives, seen.allocations_before, seen.allocations)


def gradient_of_retry(worker, batch, objective, role):
    rank, model = dist.get_rank(), worker.models.sharded[role].model
    worker.trainer.trained[role].optimizer.adamw.zero_grad()
    assert not worker.trainer.backward(batch.select([2 * rank, 2 * rank + 1]), objective, role).out_of_memory
    return {name: p.grad.to_local().clone() for name, p in model.named_parameters() if p.requires_grad}


def sweep(group, points, role="actor"):
    """Fails the last rank at `points` allocations, or around every collective and 20 more if that is None."""
    workers = group.devices.workers
    batch, objective = mini_batch(rows_of(*[(3 + row, [4]) for row in range(2 * workers)])), OBJECTIVE
    if role == "critic":
        objective = CriticObjective(CriticSettings(), 1)
        targets = batch.columns["advantages"]
        batch = objective.prepare(batch.with_columns(returns=targets, values=targets / 2), 0)
    call = (batch, objective, role)
    want = group.call(ReusableWorker.run, gradient_of_retry, *call)
    assert all(any(gradient.any() for gradient in gradients.values()) for gradients in want)
    roomy = group.call(ReusableWorker.run, attempt, *call, {})
    last = roomy[-1]

    rng = random.Random(0)
    near_collectives = {number + step for number in last.allocations_before for step in (-1, 0)}
    near_collectives = sorted(near_collectives & set(range(last.allocations)))
    if points is None:
        chosen = near_collectives + rng.sample(range(last.allocations), 20)
    else:
        chosen = near_collectives[:: -len(near_collectives) // points]
    for index, allocation in enumerate(chosen):
        failing = {workers - 1: allocation}
        if index % 3 == 2:  # another rank fails too, earlier or later
            failing[0] = rng.randrange(roomy[0].allocations)
        attempts = group.call(ReusableWorker.run, attempt, *call, failing)
        assert [each.out_of_memory for each in attempts] == [rank in failing for rank in range(workers)], failing
        assert [each.collectives for each in attempts] == [roomy[0].collectives] * workers, failing
        torch.testing.assert_close(group.call(ReusableWorker.run, gradient_of_retry, *call), want, atol=0, rtol=0)
    print(len(chosen), "failures")
    return {name for name, *_ in last.collectives[1:]}  # the first agrees on the number of passes


@pytest.mark.parametrize(
    ("override", "kept", "collectives"),
    [
        (RECOMPUTED, Kept.NOTHING, {"c10d::_allgather_base_", "c10d::_reduce_scatter_base_"}),
        (RECOMPUTED, Kept.WEIGHTS_AND_GRADIENT, {"c10d::_allgather_base_", "c10d::_reduce_scatter_base_"}),
        (REPLICAS, Kept.NOTHING, {"c10d::allreduce_"}),
    ],
)
def test_ranks_issue_the_same_collectives_and_the_retry_has_the_same_gradient(
    group_of, model_path, override, kept, collectives
):
    group = load(group_of(2), model_path("qwen2", num_hidden_layers=1), ONE_ROW_A_PASS, override)
    assert sweep(keep(group, kept), points=3) == collectives


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "architecture", "overrides"),
    [
        (1, "qwen2", []),
        (2, "qwen2", [RECOMPUTED]),
        (2, "llama", ["actor.fsdp_config.reshard_after_forward=false"]),  # tied embeddings
        (2, "llama", [REPLICAS]),
        (2, "qwen2", ["model.lora_rank=4", RECOMPUTED]),
        (2, "gpt_oss", []),
        (4, "qwen2", ["actor.fsdp_config.fsdp_size=2"]),
    ],
)
def test_a_failure_at_any_point(group_of, model_path, workers, architecture, overrides):
    group = load(group_of(workers), model_path(architecture), ONE_ROW_A_PASS, *overrides)
    sweep(keep(group, Kept.NOTHING), points=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "architecture", "kept", "overrides"),
    [
        (2, "qwen2", Kept.WEIGHTS, [RECOMPUTED]),
        (2, "llama", Kept.WEIGHTS_AND_GRADIENT, []),
        (4, "qwen2", Kept.WEIGHTS_AND_GRADIENT, ["actor.fsdp_config.fsdp_size=2"]),
    ],
)
def test_a_failure_at_any_point_while_weights_are_kept(group_of, model_path, workers, architecture, kept, overrides):
    group = load(group_of(workers), model_path(architecture, num_hidden_layers=1), ONE_ROW_A_PASS, *overrides)
    sweep(keep(group, kept), points=None)


@pytest.mark.slow
def test_a_failure_at_any_point_of_the_critic(group_of, model_path):
    def fill_value_layer(worker):
        """It starts at zero, which would give the layers no gradient."""
        worker.models.sharded["critic"].model.get_output_embeddings().weight.detach().fill_(0.1)

    critic = ["algorithm.adv_estimator=gae", f"critic.model.path={model_path()}", "critic.ppo_max_token_len_per_gpu=1"]
    group = load(group_of(2), model_path(), *critic)
    group.call(ReusableWorker.run, fill_value_layer)
    sweep(group, points=None, role="critic")


@pytest.mark.slow
def test_a_failure_in_a_model_whose_root_unit_has_no_parameters(group_of, tmp_path):
    """OLMo's norms have no weights. After a scoring pass, FSDP would prefetch the output layer once more."""
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = AutoConfig.for_model("olmo", num_hidden_layers=1, eos_token_id=2, **sizes)
    path = save_model(tmp_path, AutoModelForCausalLM.from_config(config))
    sweep(keep(load(group_of(2), path, ONE_ROW_A_PASS), Kept.NOTHING), points=6)


def test_a_failure_before_the_model_has_ever_run(group_of, model_path):
    def fail_at_once(worker, batch):
        with FailingAllocator(0 if dist.get_rank() else None).watching(worker.trainer.actor):
            return worker.trainer.backward(batch, OBJECTIVE).out_of_memory

    group = load(group_of(2), model_path())
    assert group.call(ReusableWorker.run, fail_at_once, mini_batch(ROWS)) == [False, True]
    group.call(Trainer.use_less_memory, "actor", 64)
    assert_gradient_is_plain(group, model_path(), ROWS)


def test_a_parameter_that_one_rank_does_not_use_is_still_reduced(group_of, model_path):
    """As with an expert that is a module of its own, and gets no token."""

    def reduce_scatters(worker, batch):
        if dist.get_rank():
            worker.trainer.actor.layers[0].mlp.forward = torch.zeros_like
        with FailingAllocator(None).watching(worker.trainer.actor) as seen:
            worker.trainer.backward(batch, OBJECTIVE)
        return seen.collectives

    first, second = load(group_of(2), model_path()).call(ReusableWorker.run, reduce_scatters, mini_batch(ROWS))
    assert first == second


def run_out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory")


def always_fail(worker, ranks):
    if dist.get_rank() in ranks:
        worker.trainer.actor.layers[1].mlp.register_forward_hook(run_out_of_memory)


def test_a_second_failure_says_what_to_change(group_of, model_path):
    group = load(group_of(1), model_path())
    group.call(ReusableWorker.run, always_fail, [0])
    with pytest.raises(UserError, match=r"(?s)again in a pass of only two tokens.*param_offload"):
        group.call(Trainer.backward, mini_batch(ROWS), OBJECTIVE)


@pytest.mark.slow
def test_a_second_failure_ends_the_call_while_the_other_rank_waits(cluster, model_path):
    with WorkerGroup(ResourcePool(Devices("cpu", 1, 2), 60), ReusableWorker, timeout_seconds=120) as group:
        load(group, model_path()).call(ReusableWorker.run, always_fail, [1])
        with pytest.raises(UserError, match="Worker 1 ran out of memory in the update, and again"):
            group.call(Trainer.backward, mini_batch(ROWS), OBJECTIVE)
        assert not group.is_idle()


def test_a_failure_inside_a_collective_is_not_recovered_from(group_of, model_path):
    """Nothing says whether it was sent."""

    def fail_to_gather(worker, batch):
        with mock.patch.object(dist, "all_gather_single", run_out_of_memory), pytest.raises(torch.OutOfMemoryError):
            worker.trainer.backward(batch, OBJECTIVE)

    load(group_of(2), model_path()).call(ReusableWorker.run, fail_to_gather, mini_batch(ROWS))


def test_replicas_of_a_model_that_runs_a_layer_twice_refuse_to_recover(group_of, model_path):
    def fail_between_the_two_all_reduces(worker, batch):
        body = worker.trainer.actor.model.model
        body.layers[0] = body.layers[1]
        outputs = []

        def fail_after_first_call(_, __, output):
            outputs.append(output)
            if len(outputs) == 1:
                output.register_hook(run_out_of_memory)

        body.layers[1].mlp.register_forward_hook(fail_after_first_call)
        with pytest.raises(UserError, match="runs a layer twice"):
            worker.trainer.backward(batch, OBJECTIVE)

    group = load(group_of(2), model_path(), REPLICAS)
    group.call(ReusableWorker.run, fail_between_the_two_all_reduces, mini_batch(ROWS))


def test_the_reset_before_a_backward_call_keeps_the_gradient_so_far(group_of, model_path):
    group, batch = load(group_of(2), model_path()), mini_batch(ROWS)
    group.call(Trainer.backward, batch.select([0, 1, 2, 3]), OBJECTIVE)
    group.call(Trainer.forward, batch, OBJECTIVE)
    group.call(Trainer.backward, batch.select([4, 5, 6, 7]), OBJECTIVE)
    got = group.call(ReusableWorker.run, gradients)[0]
    torch.testing.assert_close(got, plain_gradients(model_path(), ROWS), atol=2e-5, rtol=1e-4)
