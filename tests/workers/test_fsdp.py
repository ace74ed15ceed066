"""The actor and the reference on real FSDP2 ranks."""

import gc
import random
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from rlcore.algorithms.objective import ActorObjective
from rlcore.algorithms.policy_losses import POLICY_LOSSES
from rlcore.batching.batch import Batch
from rlcore.settings.schema.roles import ActorSettings
from rlcore.types import Request, SamplingParams
from tests.support.failing_passes import FailingAllocator
from tests.support.modeling import plain
from tests.support.modeling.models import make_model, open_plain, save_model, scripted_model
from tests.support.settings import FLOAT32, settings_of
from tests.support.tensors import LargestTensor
from tests.support.workers import ReusableWorker, engine_weights, generate, gradients, weights
from workers.cluster.parallel import ParallelDims
from workers.fsdp import sharding
from workers.memory.planning.sizes import Kept
from workers.model.loading import open_model
from workers.model.units import Units
from workers.roles.generator import Generator
from workers.roles.hosted import Roles
from workers.roles.models import Models
from workers.roles.trainer import Trainer
from workers.roles.worker import hybrid_worker

OBJECTIVE = ActorObjective(ActorSettings(), POLICY_LOSSES["vanilla"], 1)


def load(group, path, *overrides, longest=128, images=None):
    settings = settings_of(*FLOAT32, f"model.path={path}", *overrides)
    group.call(ReusableWorker.load, Roles.of(settings, longest, images))
    return group


def keep(group, kept):
    """Overrides the plan, which keeps everything between a tiny model's micro-batches."""

    def change(worker):
        for state in worker.trainer.trained.values():
            state.budget.size = replace(state.budget.size, kept=kept)

    group.call(ReusableWorker.run, change)
    return group


def rows_of(*shapes):
    """Each shape is a prompt's length and its responses' lengths."""
    rng, rows = random.Random(0), []
    for group, (prompt_length, response_lengths) in enumerate(shapes):
        prompt = rng.choices(range(3, 64), k=prompt_length)
        rows += [(prompt, rng.choices(range(3, 64), k=length), group) for length in response_lengths]
    return rows


def mini_batch(rows, masked=(), scale=1.0):
    """Row i has the advantage i - 0.7."""
    batch = Batch.from_rows(*zip(*rows, strict=True))
    batch.loss_mask[batch.per_token(torch.tensor([row in masked for row in range(len(rows))]))] = False
    advantages = batch.per_token(torch.arange(len(rows)) - 0.7) * scale
    return OBJECTIVE.prepare(batch.with_columns(advantages=advantages, sampler_logprobs=advantages * 0), 0)


def plain_gradients(path, rows, masked=()):
    model = open_plain(path)
    terms = [(0.7 - i) * plain.logprobs(model, p, r) for i, (p, r, _) in enumerate(rows) if i not in masked]
    torch.cat(terms).mean().backward()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}


def assert_gradient_is_plain(group, path, rows, masked=()):
    group.call(Trainer.backward, mini_batch(rows, masked), OBJECTIVE)
    for rank_gradients in group.call(ReusableWorker.run, gradients):
        torch.testing.assert_close(rank_gradients, plain_gradients(path, rows, masked), atol=2e-5, rtol=1e-4)


ROWS = rows_of((9, [1, 3, 14, 6]), (2, [40]), (20, [5, 5, 1]))


@pytest.mark.parametrize(
    ("workers", "overrides"),
    [
        (1, []),
        (1, ["actor.ppo_max_token_len_per_gpu=1"]),
        (1, ["actor.ppo_max_token_len_per_gpu=28", "model.enable_gradient_checkpointing=true"]),
        (2, []),
        (2, ["actor.ppo_max_token_len_per_gpu=28", "model.enable_gradient_checkpointing=true"]),
        (2, ["actor.ppo_max_token_len_per_gpu=28", "actor.fsdp_config.reshard_after_forward=false"]),
        (2, ["actor.ppo_max_token_len_per_gpu=28", "actor.fsdp_config.reshard_after_forward=true"]),
        (2, ["actor.ppo_max_token_len_per_gpu=28", "actor.fsdp_config.fsdp_size=1"]),
        pytest.param(4, ["actor.ppo_max_token_len_per_gpu=1", "actor.fsdp_config.fsdp_size=2"], marks=pytest.mark.slow),
        pytest.param(3, [], marks=pytest.mark.slow),
    ],
)
def test_one_update_for_every_layout(group_of, model_path, workers, overrides):
    group = load(group_of(workers), model_path(), "actor.grad_clip=0.1", *overrides)
    assert_gradient_is_plain(group, model_path(), ROWS)

    model, want = open_plain(model_path()), plain_gradients(model_path(), ROWS)
    for name, parameter in model.named_parameters():
        parameter.grad = want[name]
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    torch.optim.AdamW(model.parameters(), lr=1e-3).step()
    assert group.call(Trainer.step, 1e-3) == pytest.approx(float(norm), rel=1e-5) and norm > 0.1
    for rank_weights in group.call(ReusableWorker.run, weights):
        torch.testing.assert_close(rank_weights, dict(model.named_parameters()), atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    "overrides", [[], ["actor.fsdp_config.fsdp_size=1"], ["model.enable_gradient_checkpointing=true"]]
)
def test_an_untied_embedding_and_output_layer_are_units_of_their_own(group_of, model_path, overrides):
    """One rank makes its logits in more chunks than the other, which must not change its collectives."""

    def watch(worker):
        model, worker.models.gathered = worker.trainer.actor.model, set()
        worker.trainer.actor._root.head._chunk_logits = 64 * (3 if torch.distributed.get_rank() else 100)

        def note(*_):
            ends = {"embedding": model.model.embed_tokens.weight, "output layer": model.lm_head.weight}
            worker.models.gathered |= {name for name, weight in ends.items() if not isinstance(weight, DTensor)}

        model.model.layers[0].mlp.register_forward_pre_hook(note)
        model.model.layers[0].mlp.register_full_backward_pre_hook(note)

    path = model_path("qwen2")
    group = keep(load(group_of(2), path, "actor.ppo_max_token_len_per_gpu=28", *overrides), Kept.NOTHING)
    group.call(ReusableWorker.run, watch)
    assert_gradient_is_plain(group, path, ROWS)
    assert group.call(ReusableWorker.run, lambda worker: worker.models.gathered) == [set(), set()]


def test_only_the_first_layers_are_recomputed_and_none_twice(group_of, model_path):
    def recompute_one(worker):
        worker.models.calls = []
        for number, layer in enumerate(worker.trainer.actor.layers):
            layer.mlp.register_forward_pre_hook(lambda *_, number=number: worker.models.calls.append(number))
        worker.trainer.actor.recompute_layers(1)
        worker.trainer.actor.recompute_layers(1)

    group = load(group_of(2), model_path())
    group.call(ReusableWorker.run, recompute_one)
    assert_gradient_is_plain(group, model_path(), ROWS)
    assert group.call(ReusableWorker.run, lambda worker: worker.models.calls) == [[0, 1, 0]] * 2


@pytest.mark.slow
def test_compiled_layers_and_head_under_fsdp_with_one_layer_recomputed(group_of, model_path):
    """What a GPU that is short of memory runs, with a CPU's code generation."""

    def compiled_worker(context, roles):
        with mock.patch("workers.fsdp.build._compiles", return_value=True):
            return hybrid_worker(context, roles)

    settings = settings_of(*FLOAT32, f"model.path={model_path()}", "actor.ppo_max_token_len_per_gpu=28")
    (group := group_of(2)).call(ReusableWorker.load, Roles.of(settings, 128), compiled_worker)
    group.call(ReusableWorker.run, lambda worker: worker.trainer.actor.recompute_layers(1))
    assert_gradient_is_plain(group, model_path(), ROWS)


def test_replicas_add_up_their_gradients_once_for_any_number_of_micro_batches(group_of, model_path):
    def all_reduces(worker, batch):
        with mock.patch.object(torch.distributed, "all_reduce", wraps=torch.distributed.all_reduce) as counted:
            worker.trainer.backward(batch, OBJECTIVE)
        return counted.call_count

    group = load(group_of(2), model_path(), "actor.ppo_max_token_len_per_gpu=1", "actor.fsdp_config.fsdp_size=1")
    one, many = (group.call(ReusableWorker.run, all_reduces, mini_batch(rows)) for rows in (ROWS[:1], ROWS))
    assert one == many and min(one) > 1


@pytest.mark.parametrize(
    ("kept", "all_gathers", "reduce_scatters"),
    # The units are the root, the embedding, two layers and the output layer. Layers are gathered for each direction.
    [(Kept.NOTHING, 3 * 7, 3 * 5), (Kept.WEIGHTS, 5, 3 * 5), (None, 5, 5)],
)
def test_three_micro_batches_gather_and_reduce_once_where_the_plan_keeps_the_result(
    group_of, model_path, kept, all_gathers, reduce_scatters
):
    def count(worker, batch):
        actor, first_row = worker.trainer.actor, 3 * torch.distributed.get_rank()
        with FailingAllocator(None).watching(actor) as seen:
            worker.trainer.backward(batch.select(range(first_row, first_row + 3)), OBJECTIVE)
        assert all(isinstance(parameter, DTensor) for parameter in actor.model.parameters())
        return Counter(name for name, *_ in seen.collectives)

    path, rows = model_path("qwen2"), rows_of(*[(5, [4])] * 6)
    group = load(group_of(2), path, "actor.ppo_max_token_len_per_gpu=1")
    if kept:
        keep(group, kept)
    for counts in group.call(ReusableWorker.run, count, mini_batch(rows)):
        assert (counts["c10d::_allgather_base_"], counts["c10d::_reduce_scatter_base_"]) == (
            all_gathers,
            reduce_scatters,
        )
    got = group.call(ReusableWorker.run, gradients)[0]
    torch.testing.assert_close(got, plain_gradients(path, rows), atol=2e-5, rtol=1e-4)


def test_a_kept_gradient_takes_a_parameter_that_only_some_passes_use_in_bfloat16(group_of, model_path):
    def use_the_mlp_in_odd_passes(worker):
        mlp, passes = worker.trainer.actor.layers[0].mlp, []
        mlp.register_forward_pre_hook(lambda *_: passes.append(1))
        mlp.forward = lambda hidden: type(mlp).forward(mlp, hidden) if len(passes) % 2 else torch.zeros_like(hidden)

    results = []
    for kept in (Kept.NOTHING, Kept.WEIGHTS_AND_GRADIENT):
        group = keep(load_computing_in_bfloat16(group_of(2), model_path(), "actor.ppo_max_token_len_per_gpu=1"), kept)
        group.call(ReusableWorker.run, use_the_mlp_in_odd_passes)
        group.call(Trainer.backward, mini_batch(rows_of(*[(5, [4])] * 4)), OBJECTIVE)
        results.append(group.call(ReusableWorker.run, gradients)[0])
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-5)
    assert results[0]["model.layers.0.mlp.up_proj.weight"].any()


def test_ranks_with_unequal_micro_batch_counts_do_not_hang(group_of, model_path):
    rows = rows_of((30, [30]), (30, [30]), (30, [30]), (4, [4]))
    batch = mini_batch(rows)
    shares = [batch.select([0, 1, 2]), batch.select([3])]
    group = load(group_of(2), model_path(), "actor.ppo_max_token_len_per_gpu=64")
    group.call(ReusableWorker.run, lambda w: w.trainer.backward(shares[torch.distributed.get_rank()], OBJECTIVE))
    got = group.call(ReusableWorker.run, gradients)[0]
    torch.testing.assert_close(got, plain_gradients(model_path(), rows), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "mamba"])
def test_a_rank_with_no_rows(group_of, model_path, architecture):
    path, rows = model_path(architecture), rows_of((5, [4]))
    group = load(group_of(2), path)
    got = group.call(Models.score, mini_batch(rows), "actor")
    torch.testing.assert_close(got, plain.logprobs(open_plain(path), *rows[0][:2]).detach())
    assert_gradient_is_plain(group, path, rows)


def test_everything_masked_on_one_rank_and_then_on_all(group_of, model_path):
    rows = rows_of((5, [9]), (5, [9]))
    group = load(group_of(2), model_path())
    assert_gradient_is_plain(group, model_path(), rows, masked=[1])
    group.call(Trainer.step, 0.0)
    metrics = group.call(Trainer.backward, mini_batch(rows, masked=[0, 1]), OBJECTIVE).metrics
    assert set(metrics.values()) == {0.0} and group.call(Trainer.step, 1e-3) == 0.0


def test_old_and_reference_passes_are_at_the_temperature_and_in_row_order(group_of, model_path):
    overrides = ["rollout.temperature=0.5", "actor.use_kl_loss=true", "ref.log_prob_max_token_len_per_gpu=20"]
    group, model = load(group_of(2), model_path(), *overrides), open_plain(model_path())
    want = torch.cat([plain.logprobs(model, prompt, response, 0.5) for prompt, response, _ in ROWS]).detach()
    for name in ("actor", "reference"):
        torch.testing.assert_close(group.call(Models.score, mini_batch(ROWS), name), want, atol=2e-5, rtol=1e-5)


def optimizer_state(worker):
    moments = [
        value for state in worker.trainer.trained["actor"].optimizer.adamw.state.values() for value in state.values()
    ]
    return weights(worker), [(m.to_local() if isinstance(m, DTensor) else m).clone() for m in moments]


def test_a_nan_gradient_changes_nothing_and_is_reported(group_of, model_path):
    group = load(group_of(2), model_path())
    group.call(Trainer.backward, mini_batch(ROWS), OBJECTIVE)
    group.call(Trainer.step, 1e-3)
    before = group.call(ReusableWorker.run, optimizer_state)
    poisoned = mini_batch(ROWS)
    poisoned.columns["advantages"][-1] = torch.nan  # on the last rank alone
    group.call(Trainer.backward, poisoned, OBJECTIVE)
    assert torch.tensor(group.call(Trainer.step, 1e-3)).isnan()
    torch.testing.assert_close(group.call(ReusableWorker.run, optimizer_state), before, atol=0, rtol=0)
    group.call(Trainer.backward, mini_batch(ROWS), OBJECTIVE)
    assert group.call(Trainer.step, 1e-3) > 0


def load_computing_in_bfloat16(group, path, *overrides, **options):
    """Emulated, where the CPU has no bfloat16."""

    def pretend(_, native):
        torch.cpu._is_avx512_bf16_supported = (lambda: True) if native else torch.cpu._really_has_bf16

    def remember(_):
        vars(torch.cpu).setdefault("_really_has_bf16", torch.cpu._is_avx512_bf16_supported)

    group.call(ReusableWorker.run, remember)
    group.call(ReusableWorker.run, pretend, True)
    load(group, path, *(override.replace("float32", "bfloat16") for override in FLOAT32), *overrides, **options)
    group.call(ReusableWorker.run, pretend, False)
    return group


def test_small_updates_add_up_from_a_bfloat16_checkpoint(group_of, tmp_path):
    model = make_model().bfloat16()
    model.model.norm.weight.data.fill_(1.0)
    group = load_computing_in_bfloat16(group_of(1), save_model(tmp_path, model), "actor.optim.weight_decay=0")

    def hundred_steps(worker):
        for _ in range(100):
            weight = worker.trainer.actor.model.model.norm.weight
            weight.grad = torch.full_like(weight, 0.01)
            worker.trainer.step(1e-6)
        return weights(worker)["model.norm.weight"]

    (weight,) = group.call(ReusableWorker.run, hundred_steps)
    assert (1 - weight).tolist() == pytest.approx([1e-4] * 32, rel=0.05)


@pytest.mark.parametrize(
    ("workers", "kind"), [(2, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu(bfloat16=True))]
)
def test_bfloat16_stays_near_float32_and_is_exported_as_bfloat16(group_of, model_path, tmp_path, workers, kind):
    path = model_path("qwen3", head_dim=16)
    group = load_computing_in_bfloat16(group_of(workers, kind), path, "actor.use_kl_loss=true")
    group.call(Generator.start_generating, 0)
    completions = generate(group, [Request(i, ROWS[0][0], SamplingParams(70), i) for i in range(4)])
    group.call(Generator.sleep)
    rows = [(ROWS[0][0], completion.token_ids, 0) for completion in completions]
    exact = torch.cat([plain.logprobs(open_plain(path), prompt, response) for prompt, response, _ in rows])
    scored = [group.call(Models.score, mini_batch(rows), name) for name in ("actor", "reference")]
    for logprobs in (torch.tensor([c.logprobs for c in completions]).flatten(), *scored):
        assert 0 < (logprobs - exact).abs().mean() < 0.03

    group.call(Trainer.backward, mini_batch(rows), OBJECTIVE)
    got, want = group.call(ReusableWorker.run, gradients)[0], plain_gradients(path, rows)
    got, want = (torch.cat([gradient.flatten() for gradient in each.values()]) for each in (got, want))
    assert got.dtype == torch.float32 and (got - want).norm() < 0.1 * want.norm()
    group.call(Trainer.export, tmp_path)
    assert type(open_plain(path)).from_pretrained(tmp_path).dtype == torch.bfloat16


def test_tied_embeddings_stay_tied_in_trainer_engine_and_export(group_of, model_path, tmp_path):
    group = load(group_of(2), model_path(), "rollout.checkpoint_engine.update_weights_bucket_megabytes=0.01")
    group.call(Trainer.backward, mini_batch(ROWS), OBJECTIVE)
    group.call(Trainer.step, 0.1)
    group.call(Generator.start_generating, 1)
    group.call(Trainer.export, tmp_path)
    trained = group.call(
        ReusableWorker.run, lambda worker: worker.trainer.actor.model.lm_head.weight.full_tensor().detach()
    )[0]
    assert not torch.allclose(trained, open_plain(model_path()).lm_head.weight)
    assert torch.equal(group.call(ReusableWorker.run, weights)[0]["model.embed_tokens.weight"], trained)
    for state in [*group.call(ReusableWorker.run, engine_weights), open_plain(tmp_path).state_dict()]:
        assert torch.equal(state["lm_head.weight"], trained) and torch.equal(
            state["model.embed_tokens.weight"], trained
        )
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")


def test_no_rank_holds_the_whole_float32_model_while_loading(group_of, tmp_path):
    path = save_model(tmp_path, make_model(num_hidden_layers=8).bfloat16())
    settings = settings_of(f"model.path={path}").actor_rollout_ref

    def largest_share_in_float32(_):
        model, held, real = open_model(settings.model), [], sharding.fully_shard
        total = sum(parameter.numel() for parameter in model.parameters())

        def measure_then_shard(module, **options):
            gc.collect()
            local = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
            held.append(sum(p.untyped_storage().nbytes() // 4 for p in local if p.dtype == torch.float32))
            return real(module, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sharding, "fully_shard", measure_then_shard)
            mesh = ParallelDims(2).fsdp_mesh("cpu", shards=2)
            sharding.shard(model, Units.of(model), mesh, True, torch.device("cpu"), torch.float32)
        return max(held) / total

    assert all(0.5 < share < 0.6 for share in group_of(2).call(ReusableWorker.run, largest_share_in_float32))


def test_a_32000_token_sequence_trains_with_no_tokens_by_tokens_tensor(group_of, model_path):
    path = model_path(max_position_embeddings=32768, num_hidden_layers=1, num_attention_heads=2)
    group, rows = load(group_of(1), path, longest=32000), rows_of((100, [31900]))

    def watched_backward(worker, batch):
        with LargestTensor() as largest:
            worker.trainer.backward(batch, OBJECTIVE)
        return largest.elements

    (elements,) = group.call(ReusableWorker.run, watched_backward, mini_batch(rows))
    assert elements <= 512 * 32000
    model = type(open_plain(path)).from_pretrained(path, attn_implementation="sdpa")
    (0.7 * plain.logprobs(model, *rows[0][:2])).mean().backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert group.call(Trainer.step, 1e-3) == pytest.approx(float(norm), rel=1e-3)


def test_a_float32_output_layer_is_not_rounded_in_the_engine_or_the_trainer(group_of, tmp_path):
    """The body is exact in bfloat16, and the logits are not."""
    model = open_plain(scripted_model(tmp_path, {})).bfloat16()
    model.lm_head.weight.data.normal_(0, 2)
    model.model.embed_tokens.weight.data.copy_(torch.randn(64, 64).sign())
    path = save_model(tmp_path, model)

    def errors(in_float32):
        group = load_computing_in_bfloat16(
            group_of(1), path, f"model.fp32_output_layer={in_float32}", "rollout.temperature=20"
        )
        group.call(Generator.start_generating, 0)
        (completion,) = generate(group, [Request(0, [5], SamplingParams(40, temperature=20), 0)])
        group.call(Generator.sleep)
        scored = group.call(Models.score, mini_batch([([5], completion.token_ids, 0)]), "actor")
        exact = plain.logprobs(open_plain(path), [5], completion.token_ids, 20).detach()
        return [float((logprobs - exact).abs().max()) for logprobs in (torch.tensor(completion.logprobs), scored)]

    assert max(errors(True)) < 1e-5 and min(errors(False)) > 1e-3


@pytest.mark.parametrize(
    ("workers", "kind"), [(2, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu(bfloat16=True))]
)
def test_lora_in_bfloat16_keeps_float32_adapters_on_a_frozen_16_bit_model(group_of, model_path, workers, kind):
    path, overrides = model_path("qwen3", head_dim=16), ["model.lora_rank=4", "actor.use_kl_loss=true"]
    group = load_computing_in_bfloat16(group_of(workers, kind), path, *overrides)
    before = group.call(Models.score, mini_batch(ROWS), "reference")
    group.call(Trainer.backward, mini_batch(ROWS), OBJECTIVE)
    group.call(Trainer.step, 0.02)
    kinds = group.call(
        ReusableWorker.run, lambda w: {(p.requires_grad, p.dtype) for p in w.trainer.actor.model.parameters()}
    )
    assert kinds[0] == {(True, torch.float32), (False, torch.bfloat16)}
    assert torch.equal(group.call(Models.score, mini_batch(ROWS), "reference"), before)
    assert (group.call(Models.score, mini_batch(ROWS), "actor") - before).abs().mean() > 0.1
