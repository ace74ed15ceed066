"""The chunked head and its own backward pass, against autograd on whole logits."""

import copy
import math

import pytest
import torch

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
