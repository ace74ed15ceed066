"""Ulysses sequence parallelism on real ranks, against plain transformers and against a size of 1."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForSequenceClassification

from rlcore.algorithms.objective import CriticObjective
from rlcore.batching.batch import Batch
from rlcore.batching.kept_sets import KeptSets
from rlcore.errors import UserError
from rlcore.settings.schema.roles import CriticSettings
from tests.support.failing_passes import FailingAllocator
from tests.support.modeling import plain
from tests.support.modeling.models import COMMON, PAD, open_plain, save_model
from tests.support.settings import FLOAT32, settings_of
from tests.support.workers import ReusableWorker, gradients
from tests.workers.test_fsdp import (
    OBJECTIVE,
    ROWS,
    assert_gradient_is_plain,
    keep,
    mini_batch,
    plain_gradients,
    rows_of,
)
from workers.cluster.devices import Devices
from workers.cluster.group import WorkerGroup
from workers.cluster.pool import ResourcePool
from workers.memory.planning.sizes import Kept
from workers.roles.hosted import Roles
from workers.roles.models import Models
from workers.roles.trainer import Trainer
from workers.roles.worker import training_worker

SMALL_PASSES = "actor.ppo_max_token_len_per_gpu=14"
RECOMPUTED = "model.enable_gradient_checkpointing=true"
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def load(group, path, size, *overrides, build=training_worker):
    settings = settings_of(*FLOAT32, f"model.path={path}", f"actor.ulysses_sequence_parallel_size={size}", *overrides)
    group.call(ReusableWorker.load, Roles.of(settings, 128), build)
    return group


def update(group, batch):
    objective = replace(OBJECTIVE, replays=batch.replays)
    return group.call(Trainer.backward, batch, objective).metrics, group.call(ReusableWorker.run, gradients)[0]


@pytest.mark.parametrize(
    ("workers", "size", "architecture", "config", "overrides"),
    [
        (2, 2, "qwen2", {"num_key_value_heads": 1}, [SMALL_PASSES]),
        slow(2, 2, "gpt_oss", {}, [RECOMPUTED]),  # sinks, a window and experts
        slow(2, 2, "qwen3", {"num_attention_heads": 6, "num_key_value_heads": 3}, []),
        slow(4, 2, "qwen2", {"num_key_value_heads": 1}, [SMALL_PASSES, "actor.fsdp_config.fsdp_size=2"]),
        slow(4, 4, "gpt2", {}, [RECOMPUTED, "actor.fsdp_config.reshard_after_forward=true"]),
    ],
)
def test_gradient_metrics_and_log_probs_equal_those_of_size_1(
    group_of, model_path, workers, size, architecture, config, overrides
):
    """The rows share prompts, one is masked, and another has masked tokens."""
    path, batch = model_path(architecture, **config), mini_batch(ROWS, masked=[1])
    holes = replace(batch, loss_mask=batch.loss_mask & (torch.arange(len(batch.loss_mask)) % 5 != 0))
    holes = OBJECTIVE.prepare(holes, 0)
    want = update(load(group_of(workers), path, 1, *overrides), holes)

    group = load(group_of(workers), path, size, *overrides)
    torch.testing.assert_close(update(group, holes), want, **CLOSE)
    group.call(Trainer.step, 0.0)
    assert_gradient_is_plain(group, path, ROWS, masked=[1])
    logprobs = torch.cat([plain.logprobs(open_plain(path), *row[:2]) for row in ROWS]).detach()
    torch.testing.assert_close(group.call(Models.score, batch, "actor"), logprobs, **CLOSE)


@pytest.mark.parametrize("workers", [2, slow(4)])
def test_each_rank_runs_half_of_a_sequence_even_if_it_has_no_label_or_its_group_no_row(group_of, model_path, workers):
    rows = rows_of((38, [4]))
    group = load(group_of(workers), model_path(), 2)
    assert_gradient_is_plain(group, model_path(), rows)
    tokens = group.call(ReusableWorker.run, lambda worker: worker.trainer.actor._root.last_pass_tokens)
    assert tokens == [21, 21, 1, 1][:workers]


@pytest.mark.slow
def test_new_workers_tell_the_driver_how_to_divide_a_batch(cluster, model_path):
    settings = settings_of(*FLOAT32, f"model.path={model_path()}", "actor.ulysses_sequence_parallel_size=2")
    with WorkerGroup(ResourcePool(Devices("cpu", 1, 2), 60), training_worker, Roles.of(settings, 128)) as group:
        got = group.call(Models.score, mini_batch(ROWS), "actor")
    want = torch.cat([plain.logprobs(open_plain(model_path()), *row[:2]) for row in ROWS]).detach()
    torch.testing.assert_close(got, want, **CLOSE)


def test_kept_sets_and_the_penalty_follow_their_tokens(group_of, model_path):
    rng, batch = random.Random(0), mini_batch(ROWS)
    sets = [list({label, *rng.sample(range(64), rng.randint(1, 9))}) for label in batch.response_ids.tolist()]
    batch = replace(batch, kept_sets=KeptSets.from_lists(sets), repetition_penalty=1.7)
    want, got = (update(load(group_of(2), model_path(), size), batch) for size in (1, 2))
    torch.testing.assert_close(got, want, **CLOSE)
    assert not torch.allclose(got[1]["model.norm.weight"], plain_gradients(model_path(), ROWS)["model.norm.weight"])


@pytest.mark.slow
def test_each_model_has_its_own_size(group_of, model_path, tmp_path):
    torch.manual_seed(0)
    judge = AutoModelForSequenceClassification.from_pretrained(model_path(), num_labels=2).eval()
    conversations = [prompt + response for prompt, response, _ in ROWS] + [[5, PAD, 6, PAD, PAD]]
    scores = torch.stack([judge(torch.tensor([ids])).logits[0, -1] for ids in conversations]).detach()
    overrides = [
        *("actor.use_kl_loss=true", "algorithm.adv_estimator=gae", f"critic.model.path={model_path()}"),
        f"reward.reward_model={{enable: true, dtype: float32, model_path: {save_model(tmp_path, judge)}}}",
        *("distillation.enabled=true", f"distillation.teacher_models.teacher_model.model_path={model_path(seed=1)}"),
    ]
    batch = mini_batch(ROWS)
    objective = CriticObjective(CriticSettings(), 1)
    targets = batch.columns["advantages"]

    def fill_value_layer(worker):
        worker.models.sharded["critic"].model.get_output_embeddings().weight.detach().fill_(0.1)

    def critic_gradients(worker):
        return [parameter.grad.full_tensor() for parameter in worker.models.sharded["critic"].model.parameters()]

    def results(actor, reference, critic, reward_model):
        sizes = [f"ref.fsdp_config.ulysses_sequence_parallel_size={reference}"]
        sizes += [f"critic.ulysses_sequence_parallel_size={critic}"]
        sizes += [f"reward_model.ulysses_sequence_parallel_size={reward_model}"]
        group = load(group_of(4), model_path(), actor, *overrides, *sizes)
        planned = group.call(ReusableWorker.run, lambda worker: worker.device.plan.sequence_parallel_sizes)[0]
        assert planned == {
            "actor": actor,
            "reference": reference,
            "critic": critic,
            "reward_model": reward_model,
            "teacher": 1,
        }
        rows = Batch.from_rows(conversations, [[]] * len(conversations), range(len(conversations)))
        torch.testing.assert_close(group.call(Models.score, rows, "reward_model"), scores, **CLOSE)
        group.call(ReusableWorker.run, fill_value_layer)
        values = objective.prepare(batch.with_columns(returns=targets, values=targets / 2), 0)
        return [
            [group.call(Models.score, batch, name) for name in ("actor", "reference", "critic")],
            group.call(Models.score_as_teacher, batch, "teacher", True),
            group.call(Trainer.backward, values, objective, "critic").metrics,
            group.call(ReusableWorker.run, critic_gradients)[0],
        ]

    torch.testing.assert_close(results(1, 4, 2, 2), results(1, 1, 1, 1), **CLOSE)


@pytest.mark.slow
def test_compiled_layers_with_padding_and_recomputation(group_of, model_path):
    def compiled_worker(context, roles):
        real_compile = torch.compile
        with (
            mock.patch("workers.fsdp.build._compiles", return_value=True),
            mock.patch.object(torch, "compile", lambda f, **options: real_compile(f, backend="aot_eager", **options)),
        ):
            return training_worker(context, roles)

    group = load(group_of(2), model_path("qwen2"), 2, SMALL_PASSES, build=compiled_worker)
    group.call(ReusableWorker.run, lambda worker: worker.trainer.actor.recompute_layers(1))
    assert_gradient_is_plain(group, model_path("qwen2"), ROWS)
    assert group.call(ReusableWorker.run, lambda worker: worker.trainer.actor._root.last_pass_tokens) == [128, 128]


@pytest.mark.parametrize(
    ("kept", "points"), [(Kept.NOTHING, 3), slow(Kept.NOTHING, 20), slow(Kept.WEIGHTS_AND_GRADIENT, 12)]
)
def test_a_rank_that_runs_out_of_memory_sends_what_the_other_expects(group_of, model_path, kept, points):
    def attempt(worker, batch, failing):
        worker.trainer.actor.model.zero_grad()
        with FailingAllocator(failing.get(dist.get_rank())).watching(worker.trainer.actor) as seen:
            failed = worker.trainer.backward(batch, OBJECTIVE).out_of_memory
        return failed, seen.collectives, seen.allocations_before, seen.allocations

    path, rows = model_path("qwen2", num_hidden_layers=1), rows_of((9, [6]), (5, [14]))
    group = keep(load(group_of(2), path, 2, "actor.ppo_max_token_len_per_gpu=1", RECOMPUTED), kept)
    first, (_, collectives, before, count) = group.call(ReusableWorker.run, attempt, mini_batch(rows), {})
    assert any("alltoall" in name for name, *_ in collectives)
    near_collectives = sorted({number + step for number in before for step in (-1, 0)} & set(range(count)))
    rng = random.Random(0)
    for index, allocation in enumerate(rng.sample(near_collectives, points)):
        failing = {1: allocation} | ({0: rng.randrange(first[3])} if index % 3 == 2 else {})
        attempts = group.call(ReusableWorker.run, attempt, mini_batch(rows), failing)
        assert [each[:2] for each in attempts] == [(rank in failing, collectives) for rank in range(2)], failing
    group.call(ReusableWorker.run, lambda worker: worker.trainer.actor.model.zero_grad())
    assert_gradient_is_plain(group, path, rows)


@pytest.mark.parametrize(
    ("architecture", "config", "words"),
    [
        ("lfm2", {}, "conv layers need the whole sequence"),
        ("bloom", {}, "attention interface"),
        ("qwen2", {"num_attention_heads": 3, "num_key_value_heads": 3}, "its 3 attention heads"),
    ],
)
def test_a_model_that_cannot_be_split_exactly_is_refused(group_of, model_path, architecture, config, words):
    with pytest.raises(UserError, match=words):
        load(group_of(2), model_path(architecture, **config), 2)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("architecture", "config", "words"),
    [
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}, "beyond 32 tokens"),
        ("laguna", {"num_attention_heads_per_layer": [3, 6], "num_key_value_heads": 3}, "its 3 attention heads"),
    ],
)
def test_the_plan_refuses_a_split_from_the_config_alone(group_of, tmp_path, architecture, config, words):
    AutoConfig.for_model(architecture, **COMMON | config).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=words):
        load(group_of(2), tmp_path, 2)


def test_a_model_that_fails_the_packing_trial_is_refused(group_of, model_path):
    def worker_whose_trial_differs(context, roles):
        from transformers.models.llama.modeling_llama import LlamaMLP

        with mock.patch.object(LlamaMLP, "forward", lambda _, hidden: hidden.cumsum(1)):
            return training_worker(context, roles)

    with pytest.raises(UserError, match="cannot be packed"):
        load(group_of(2), model_path(), 2, build=worker_whose_trial_differs)
