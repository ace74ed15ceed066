"""Training a model with recurrent layers on packed rows, against plain transformers on one sequence at a time."""

import random

import pytest
import torch

from rlcore.batching.batch import Batch
from rlcore.batching.packing import pack
from rlcore.settings.schema.roles import ModelSettings
from tests.support.modeling import plain
from tests.support.modeling.hybrid_models import HYBRIDS, make_hybrid
from tests.support.modeling.models import open_plain
from tests.workers.test_fsdp import assert_gradient_is_plain, load, rows_of
from workers.fsdp.scorers import TokenScorer
from workers.model.architecture import inspect_architecture
from workers.model.attention import route_attention
from workers.model.head import LogitTransform, run_body
from workers.model.loading import open_model
from workers.model.packed_attention import PackedAttention
from workers.model.policy_head import PolicyHead
from workers.model.recurrent.layers import RecurrentCall, chunked_length
from workers.model.recurrent.packed import PackedRecurrence
from workers.model.recurrent.widths import RecurrentWidths


def rows_that_share():
    """A system prompt, groups' prompts, and responses that part before, at and after a multiple of 64 tokens."""
    rng = random.Random(0)

    def tokens(count):
        return rng.choices(range(3, 60), k=count)

    system = tokens(70)
    first, second, alike = system + tokens(50), system + tokens(58), tokens(80)
    responses = [alike, alike[:8] + tokens(2), alike[:75] + tokens(3), tokens(1), tokens(30)]
    return [(first, response, 0) for response in responses] + [
        (second, tokens(2), 1),
        (second, tokens(2), 1),
        (system + tokens(1), tokens(9), 2),
    ]


def assert_scores_are_plain(scorer, reference, rows):
    got, _ = scorer(Batch.from_rows(*zip(*rows, strict=True)), torch.device("cpu"))
    want = torch.cat([plain.logprobs(reference, prompt, response) for prompt, response, _ in rows])
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-5)
    for logprobs in (got, want):
        (logprobs * torch.linspace(-1, 1, len(want))).mean().backward()
    theirs = dict(reference.named_parameters())
    for name, ours in scorer.model.named_parameters():
        torch.testing.assert_close(ours.grad, theirs[name].grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("architecture", HYBRIDS)
@pytest.mark.parametrize("most_kept", [0, 100], ids=["recomputed", "kept"])
def test_one_pass_gives_the_logprobs_and_gradient_of_each_row_alone(hybrid_path, monkeypatch, architecture, most_kept):
    monkeypatch.setattr("workers.model.recurrent.packed.MOST_STACKED_KEPT", most_kept)
    model = open_model(ModelSettings(path=hybrid_path(architecture)))
    found = inspect_architecture(model, 256)
    assert found.packs and len(found.state_shapes) == 2
    scorer = TokenScorer(model, PolicyHead(found.logits, 1.0, 2**20), found.packs)
    rows = rows_that_share()
    assert_scores_are_plain(scorer, open_plain(hybrid_path(architecture)), rows)
    assert scorer.last_pass_tokens < sum(len(prompt) + len(response) for prompt, response, _ in rows) / 3


@pytest.mark.parametrize("architecture", HYBRIDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_plan_counts_the_bytes_of_the_states_that_a_trial_finds(architecture, dtype):
    model = make_hybrid(architecture).to(dtype)
    assert RecurrentWidths.of(model).state(dtype.itemsize) == inspect_architecture(model, 64).state_bytes > 0


class RunningSum(torch.nn.Module):
    """A recurrent layer that never forgets. It records the shapes of its stacks."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def forward(self, stack, cache):
        self.shapes.append(stack.shape[:2])
        start = cache.get_recurrent_state(0)
        sums = stack.cumsum(1) + (0 if start is None else start[:, None])
        cache.update_recurrent_state(sums[:, -1], 0)
        return sums


@pytest.mark.parametrize("seed", range(40))
def test_every_token_follows_exactly_its_own_sequence_and_no_stack_exceeds_the_budget(seed):
    rng = random.Random(seed)
    system = rng.choices([1, 2], k=rng.choice([0, 20]))
    rows = []
    for group in range(rng.randint(1, 5)):
        prompt = system + rng.choices([1, 2], k=rng.randint(1, 150))
        rows += [(prompt, rng.choices([1, 2], k=rng.randint(1, 90)), group) for _ in range(rng.randint(1, 9))]
    packed = pack(Batch.from_rows(*zip(*rows, strict=True)))
    packed = packed.padded(len(packed.token_ids) + rng.choice([0, 5]))
    layer = RunningSum()
    recurrence = PackedRecurrence(packed.segments, torch.device("cpu"), interval=rng.choice([1, 3, 64]))
    sums = recurrence(RecurrentCall(layer, packed.token_ids[:, None].double()))[packed.predictors, 0]
    want = [sum(prompt + response[:end]) for prompt, response, _ in rows for end in range(len(response))]
    assert sums.tolist() == want
    assert all(count * chunked_length(length) <= max(len(packed.token_ids), 512) for count, length in layer.shapes)


def test_a_groups_prompt_goes_through_a_recurrent_layer_once():
    packed = pack(Batch.from_rows([[1] * 1000] * 8, [[2 + number] * 25 for number in range(8)], [0] * 8))
    layer = RunningSum()
    PackedRecurrence(packed.segments, torch.device("cpu"))(RecurrentCall(layer, packed.token_ids[:, None].float()))
    assert layer.shapes == [(1, 960), (9, 64)]


def test_a_packed_row_is_refused_if_the_recurrent_layers_are_not_told_its_layout():
    model = make_hybrid("lfm2")
    route_attention(model)
    packed = pack(Batch.from_rows([[3], [4]], [[5, 6], [7, 8]], [0, 1]))
    with pytest.raises(ValueError, match="where the sequences"):
        run_body(model, packed.token_ids, PackedAttention(packed.segments, model.device), use_cache=False)


def test_a_layer_that_ignores_its_state_fails_the_trial(monkeypatch):
    model = make_hybrid("qwen3_5_text")
    monkeypatch.setattr("workers.model.recurrent.layers._Cache.get_recurrent_state", lambda *_, **__: None)
    assert not inspect_architecture(model, 64).packs


ROWS = rows_of((70, [1, 3, 14, 6]), (2, [40]), (20, [5, 5, 1]))


@pytest.mark.parametrize(
    ("architecture", "workers", "rows", "overrides"),
    [
        ("qwen3_5_text", 1, ROWS, []),
        ("qwen3_5_text", 2, ROWS, ["actor.ppo_max_token_len_per_gpu=80", "model.enable_gradient_checkpointing=true"]),
        ("qwen3_5_moe_text", 2, rows_of((70, [2, 3] * 15)), []),  # whose stacks are recomputed
        ("qwen3_next", 2, ROWS[:1], []),  # so that one rank has no row
        ("lfm2", 2, ROWS, []),
    ],
    ids=["one worker", "micro-batches", "short responses", "an idle rank", "convolutions"],
)
def test_sharded_ranks_give_the_plain_gradient(group_of, hybrid_path, architecture, workers, rows, overrides):
    path = hybrid_path(architecture)
    assert_gradient_is_plain(load(group_of(workers), path, *overrides), path, rows)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3_5_text", "lfm2"])
def test_compiled_layers_give_the_plain_results_and_are_not_compiled_again_for_another_batch(hybrid_path, architecture):
    torch.compiler.reset()
    model = open_model(ModelSettings(path=hybrid_path(architecture)))
    for layer in model.model.layers:
        layer.forward = torch.compile(layer.forward, dynamic=True, backend="aot_eager")
    scorer = TokenScorer(model, PolicyHead(LogitTransform(), 1.0, 2**20), packs=True, compiled=True)
    assert_scores_are_plain(scorer, open_plain(hybrid_path(architecture)), rows_that_share())
    model.zero_grad()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_scores_are_plain(scorer, open_plain(hybrid_path(architecture)), ROWS)
