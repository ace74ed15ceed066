"""The chunked head and its own backward pass, against autograd on whole logits."""

import copy
import math
import random

import pytest
import torch

from rlcore.batching.batch import Batch
from rlcore.batching.kept_sets import KeptSets
from rlcore.batching.replay import ReplayMasks
from rlcore.types import TrainingRow
from tests.support.tensors import LargestTensor
from workers.model.head import LogitTransform
from workers.model.policy_head import PolicyHead

LOSSES = {"log-probs": (0,), "entropy": (1,), "both": (0, 1)}


def plain_head(layer, hidden, labels, scale, softcap, temperature):
    logits = scale * layer(hidden).double()
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    whole = torch.distributions.Categorical(logits=logits / temperature)
    return whole.log_prob(labels).float(), whole.entropy().float()


def assert_matches_autograd(head, constants, terms, tokens=23, dtype=torch.float32, device="cpu", tolerance=2e-5):
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(8, 50).to(device, dtype), 4 * torch.randn(tokens, 8).to(device, dtype)
    labels, weights, results = torch.randint(50, (tokens,)).to(device), torch.randn(2, tokens).to(device), []
    for outputs in (head(layer, hidden.requires_grad_(), labels), plain_head(layer, hidden, labels, *constants)):
        loss = sum(outputs[term] @ weights[term] for term in terms)
        results.append([outputs, torch.autograd.grad(loss, [hidden, *layer.parameters()])])
    (got, got_gradients), (want, want_gradients) = results
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-5)
    torch.testing.assert_close(got_gradients, want_gradients, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("constants", [(1, None, 1), (0.25, None, 1), (1, 3.0, 0.7), (2, 5.0, 1.3)])
def test_values_and_gradients_are_autograds(constants, loss, monkeypatch):
    monkeypatch.setattr("workers.model.policy_head.CPU_BLOCK_LOGITS", 4 * 50)
    scale, softcap, temperature = constants
    head = PolicyHead(LogitTransform(scale, softcap), temperature, chunk_logits=10 * 50)
    assert_matches_autograd(head, constants, LOSSES[loss])


def test_in_bfloat16_only_the_output_layer_rounds():
    head = PolicyHead(LogitTransform(), 0.7, chunk_logits=100 * 50)
    assert_matches_autograd(head, (1, None, 0.7), LOSSES["both"], dtype=torch.bfloat16, tolerance=2**-7)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("constants", "dtype", "tolerance"), [((2, 5.0, 0.7), torch.float32, 1e-4), ((1, None, 1), torch.bfloat16, 2**-7)]
)
def test_the_compiled_head_is_the_plain_one(constants, dtype, tolerance, device):
    torch._dynamo.reset()
    head = PolicyHead(LogitTransform(*constants[:2]), constants[2], chunk_logits=25 * 50, compiled=True)
    for tokens, loss in [(23, "log-probs"), (7, "both"), (11, "log-probs")]:
        assert_matches_autograd(head, constants, LOSSES[loss], tokens, dtype, device, tolerance)


def test_a_float32_output_layer_rounds_only_its_gradients():
    torch.manual_seed(0)
    layer, hidden, labels = torch.nn.Linear(8, 50).bfloat16(), torch.randn(9, 8).bfloat16(), torch.arange(9)
    got = PolicyHead(LogitTransform(float32_layer=True), 1, 10 * 50)(layer, hidden, labels)[0]
    exact = copy.deepcopy(layer).float()
    want = plain_head(exact, hidden.float(), labels, 1, None, 1)[0]
    torch.testing.assert_close(got, want)
    (got.sum() + want.sum()).backward()
    torch.testing.assert_close(layer.weight.grad, exact.weight.grad.bfloat16())


def test_a_second_backward_pass_is_refused_since_the_first_overwrites_the_logits():
    layer = torch.nn.Linear(4, 10)
    logprobs, _ = PolicyHead(LogitTransform(), 1.0, 1000)(layer, torch.randn(3, 4), torch.tensor([1, 2, 3]))
    logprobs.sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace"):
        logprobs.sum().backward()


def test_logprobs_and_entropy_are_at_the_temperature():
    layer = torch.nn.Linear(1, 2, bias=False)
    layer.weight.data = torch.tensor([[0.0], [math.log(2)]])
    logprobs, entropy = PolicyHead(LogitTransform(), 0.5, 100)(layer, torch.ones(1, 1), torch.tensor([1]))
    assert logprobs.exp().item() == pytest.approx(0.8)
    assert entropy.item() == pytest.approx(-0.8 * math.log(0.8) - 0.2 * math.log(0.2))


@pytest.mark.parametrize("block_rows", [3, 10])
def test_the_full_logits_are_neither_made_nor_kept(block_rows, monkeypatch):
    monkeypatch.setattr("workers.model.policy_head.CPU_BLOCK_LOGITS", block_rows * 1000)
    layer, hidden, labels = torch.nn.Linear(4, 1000), torch.randn(103, 4), torch.randint(1000, (103,))
    head, saved = PolicyHead(LogitTransform(), 1.0, chunk_logits=10 * 1000), []
    with LargestTensor() as largest:
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
            logprobs, entropy = head(layer, hidden, labels)
        (got,) = torch.autograd.grad((logprobs + entropy).sum(), layer.weight)
    assert largest.elements == 10 * 1000 and sum(saved) < 103 * 1000 / 2
    whole = torch.distributions.Categorical(logits=layer(hidden))
    (want,) = torch.autograd.grad((whole.log_prob(labels) + whole.entropy()).sum(), layer.weight)
    torch.testing.assert_close(got, want)


def replayed_rows(truncates):
    """Some sets are not recorded, some lack their sampled token, and the last row's penalty starts anew twice."""
    rng, rows = random.Random(0), []
    for length, starts in [(9, None), (1, None), (14, [4] * 5 + [0] * 2 + [11] * 7)]:
        ids = rng.choices(range(0, 50, 4), k=4 + length)
        sets = KeptSets.from_lists([rng.sample(range(50), rng.choice([0, 1, 7])) for _ in range(length)])
        per_token = [True] * length, [0.0] * length, [0] * length
        rows.append(TrainingRow(ids[:4], ids[4:], *per_token, sets if truncates else None, starts))
    return rows


def plain_replay(logits, rows, penalty):
    """The log-probs [tokens, vocabulary] as sampled, a token at a time."""
    results = []
    for row in rows:
        for place, token in enumerate(row.response_ids):
            own = logits[len(results)]
            earlier = (row.prompt_ids + row.response_ids[:place])[
                row.penalty_starts[place] if row.penalty_starts else 0 :
            ]
            kept = (row.kept_sets and row.kept_sets.to_lists()[place]) or range(50)
            factors = [1 if i not in earlier else penalty if own[i] < 0 else 1 / penalty for i in range(50)]
            dropped = [0 if i in kept or i == token else -math.inf for i in range(50)]
            results.append((own * own.new_tensor(factors) + own.new_tensor(dropped)).log_softmax(0))
    return torch.stack(results)


@pytest.mark.parametrize(
    ("truncates", "penalty", "compiled", "device"),
    [
        (True, 1, False, "cpu"),
        (False, 1.3, False, "cpu"),
        (True, 0.8, False, "cpu"),
        pytest.param(True, 1.3, True, "cpu", marks=pytest.mark.slow),
        pytest.param(True, 1.3, True, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_replay_adds_the_logprobs_as_sampled(truncates, penalty, compiled, device, monkeypatch):
    monkeypatch.setattr("workers.model.policy_head.CPU_BLOCK_LOGITS", 4 * 50)
    torch.manual_seed(0)
    torch._dynamo.reset()
    rows = replayed_rows(truncates)
    batch = Batch.from_training_rows([[row] for row in rows[::-1]], range(3)).with_replay(rows[::-1], penalty)
    batch = batch.select([2, 1, 0])
    labels, replay = batch.response_ids.to(device), ReplayMasks(batch, torch.device(device))
    layer, hidden = torch.nn.Linear(8, 50).to(device), (4 * torch.randn(24, 8)).to(device).requires_grad_()
    head = PolicyHead(LogitTransform(2, 5.0), 0.7, chunk_logits=20 * 50, compiled=compiled)

    sampled = plain_replay(5 * torch.tanh(2 * layer(hidden).double() / 5) / 0.7, rows, penalty)
    want = (*plain_head(layer, hidden, labels, 2, 5.0, 0.7), sampled[range(24), labels].float())
    weights = torch.randn(3, 24).to(device)
    for terms in ([2], [0, 1, 2], [0]):
        got = head(layer, hidden, labels, replay)
        torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-5)
        losses = [sum(outputs[term] @ weights[term] for term in terms) for outputs in (got, want)]
        gradients = [torch.autograd.grad(loss, [hidden, *layer.parameters()], retain_graph=True) for loss in losses]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    squares = sampled.exp().square().sum(1).float()
    torch.testing.assert_close(
        head.with_squares(layer, hidden, labels, replay), (want[0], squares, want[2]), atol=2e-5, rtol=1e-5
    )
