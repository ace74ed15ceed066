"""What surrounds FlashAttention's kernels, with the textbook formulas registered as torch's kernels for a CPU."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from rlcore.batching.batch import Batch
from rlcore.batching.packing import pack
from tests.workers.model.test_model import SHARED_PREFIX_BATCH
from workers.model import flash, packed_attention
from workers.model.attention import AttentionCall, ScoreRule
from workers.model.packed_attention import PackedAttention


def scores_and_values(query, key, value, query_offsets, key_offsets, options):
    """Returns the whole row's masked scores [heads, queries, keys], and its keys and values for each query head."""
    visible = torch.zeros(len(query), len(key), dtype=torch.bool)
    for (top, bottom), (left, right) in zip(pairwise(query_offsets), pairwise(key_offsets), strict=True):
        behind = torch.arange(right - (bottom - top), right)[:, None] - torch.arange(left, right)
        reach = options["window_size_left"] if options["window_size_left"] >= 0 else len(key)
        visible[top:bottom, left:right] = (behind >= -options["window_size_right"]) & (behind <= reach)
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * options["scale"]
    return scores.masked_fill(~visible, -torch.inf), key, value


def forward(query, key, value, query_offsets, key_offsets, *_, **options):
    scores, _, value = scores_and_values(query, key, value, query_offsets, key_offsets, options)
    unused = [torch.empty(0) for _ in range(3)]
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), value), scores.logsumexp(2), *unused


def backward(output_grad, query, key, value, output, log_totals, query_offsets, key_offsets, *_, **options):
    scores, keys, values = scores_and_values(query, key, value, query_offsets, key_offsets, options)
    weights = (scores - log_totals[:, :, None]).exp()
    weights_grad = torch.einsum("qhd,khd->hqk", output_grad, values)
    scores_grad = weights * (weights_grad - (output * output_grad).sum(2).T[:, :, None]) * options["scale"]
    by_query_head = [torch.einsum("hqk,qhd->khd", *pair) for pair in ((scores_grad, query), (weights, output_grad))]
    key_grad, value_grad = (gradient.unflatten(1, (key.shape[1], -1)).sum(2) for gradient in by_query_head)
    return torch.einsum("hqk,khd->qhd", scores_grad, keys), key_grad, value_grad


@pytest.fixture
def cpu_kernels(monkeypatch):
    monkeypatch.setattr(flash, "_package", lambda: (None, "torch"))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("layout", ["nothing shared", "shared keys", "several parts"])
def test_flash_passes_give_the_plain_gradient_and_keep_no_copy_of_a_key(cpu_kernels, monkeypatch, layout, window):
    unshared = Batch.from_rows([[3, 4, 5], [6]], [[7] * 6, [8] * 3], [0, 1])
    segments = pack(unshared if layout == "nothing shared" else SHARED_PREFIX_BATCH).segments
    if layout == "several parts":
        segments = replace(segments, keys_at_once=60)
    attention = PackedAttention(segments, torch.device("cpu"))
    random = torch.Generator().manual_seed(0)
    tokens = sum(segments.query_lengths)
    *inputs, weights = (torch.randn(tokens, heads, 8, generator=random, requires_grad=True) for heads in (4, 2, 2, 4))
    call = AttentionCall(*inputs, ScoreRule(0.3, window))
    want = attention(call)

    monkeypatch.setattr(packed_attention, "flash_applies", flash.suits_flash)
    got = attention(call)
    assert {tensor.shape[0] for tensor in got.grad_fn.saved_tensors[:4]} == {tokens}
    results = [[output, *torch.autograd.grad(output, inputs, weights)] for output in (got, want)]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)
