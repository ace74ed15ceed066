"""Stacked segments and grouped heads, against attention written out a query at a time."""

import random

import pytest
import torch

from rlcore.batching.batch import Batch
from rlcore.batching.packing import pack
from workers.model import plain_attention
from workers.model.attention import AttentionCall, ScoreRule
from workers.model.packed_attention import PackedAttention


def one_query_at_a_time(segments, query, key, value, rule):
    places = torch.arange(len(key)) if segments.keys is None else segments.keys
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    outputs = []
    for own, keys in zip(segments.query_lengths, places.split(segments.key_lengths), strict=True):
        for end in range(len(keys) - own + 1, len(keys) + 1):
            seen = keys[:end][-(rule.window or end) :]
            scores = torch.einsum("hd,khd->kh", query[len(outputs)], key[seen]) * rule.scale
            scores = rule.softcap * torch.tanh(scores / rule.softcap) if rule.softcap else scores
            scores = scores if rule.sinks is None else torch.cat([scores, rule.sinks[None]])
            outputs.append(torch.einsum("kh,khd->hd", scores.softmax(0)[: len(seen)], value[seen]))
    return torch.stack(outputs)


@pytest.mark.parametrize("features", [{}, {"window": 5}, {"softcap": 1.5, "sinks": True, "window": 9}], ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_segments_of_any_sizes_attend_as_each_query_does_alone(seed, features, monkeypatch):
    monkeypatch.setattr(plain_attention, "QUERY_BLOCK", 512 if seed % 2 else 24)
    monkeypatch.setattr(plain_attention, "_STACKED_QUERIES", 40)
    rng, shared_prefix = random.Random(seed), [1] * 16 * (seed % 3 == 0)
    torch.manual_seed(seed)
    sizes = [1 if seed == 5 else rng.randint(1, 5) for _ in range(5)]
    groups = [group for group, size in enumerate(sizes) for _ in range(size)]
    prompts = [shared_prefix + [2 + group] * rng.randint(1, 12) for group in range(5)]
    row = pack(
        Batch.from_rows(
            [prompts[g] for g in groups], [rng.choices([8, 9], k=rng.randint(1, 20)) for _ in groups], groups
        )
    )
    shapes = [(6, 8), (2, 8), (2, 4), (6, 4)]
    *inputs, weights = (torch.randn(len(row.token_ids), *shape, requires_grad=True) for shape in shapes)
    sinks = [torch.randn(6, requires_grad=True)] if "sinks" in features else []
    rule = ScoreRule(0.4, **features | {"sinks": next(iter(sinks), None)})
    got = PackedAttention(row.segments, weights.device)(AttentionCall(*inputs, rule))
    want = one_query_at_a_time(row.segments, *inputs, rule)
    results = [[output, *torch.autograd.grad(output, inputs + sinks, weights)] for output in (got, want)]
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)
