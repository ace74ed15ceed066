"""The output layer with bfloat16 operands and a float32 result, against float64."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from workers.model.head import LogitTransform

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
project = LogitTransform(float32_layer=True).project


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("workers.model.float32_linear.CPU_BLOCK_WEIGHTS", 7 * 64)


class Float32Sizes(TorchDispatchMode):
    """Records the element count of every float32 tensor that an operation returns."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        self.sizes += [leaf.numel() for leaf in tree_leaves(result) if getattr(leaf, "dtype", None) == torch.float32]
        return result


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("tokens", [0, 1, 23])
def test_logits_are_not_rounded_and_gradients_only_at_the_end(tokens, bias, device):
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 200, bias).to(device, torch.bfloat16)
    hidden = torch.randn(tokens, 64).to(device, torch.bfloat16).requires_grad_()
    gradient = torch.randn(tokens, 200).to(device)
    exact_layer = copy.deepcopy(layer).double()
    exact_hidden = hidden.detach().double().requires_grad_()

    got = project(layer, hidden)
    want = exact_layer(exact_hidden)
    torch.testing.assert_close(got, want.float(), atol=1e-5, rtol=1e-5)

    got_gradients = torch.autograd.grad(got, [hidden, *layer.parameters()], gradient)
    want_gradients = torch.autograd.grad(want, [exact_hidden, *exact_layer.parameters()], gradient.double())
    torch.testing.assert_close([g.double() for g in got_gradients], list(want_gradients), atol=1e-4, rtol=2**-7)


@pytest.mark.parametrize("device", ["cpu", "meta", CUDA])  # A meta tensor takes CUDA's path.
@pytest.mark.parametrize("frozen", [False, True])
def test_no_float32_tensor_is_larger_than_the_logits_and_no_hook_runs(frozen, device):
    layer = torch.nn.Linear(64, 200).to(device, torch.bfloat16).requires_grad_(not frozen)
    layer.register_forward_pre_hook(lambda *_: pytest.fail("The hook ran."))
    hidden = torch.randn(5, 64).to(device, torch.bfloat16).requires_grad_()
    with Float32Sizes() as seen:
        project(layer, hidden).sum().backward()
    assert max(seen.sizes) == 5 * 200
    assert hidden.grad.shape == hidden.shape
    assert (layer.weight.grad is None) == frozen
