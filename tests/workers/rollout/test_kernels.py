"""The Triton kernels against plain torch: interpreted on a CPU, and for real on a GPU."""

import os
import subprocess
import sys

import pytest
import torch

from rlcore.types import Request, SamplingParams
from workers.model.architecture import CacheShape
from workers.model.attention import AttentionCall, ScoreRule
from workers.rollout.native.attention import paged_attention as reference
from workers.rollout.native.cache import LayerCache, copy_slots
from workers.rollout.native.decoding.graphs import pad_tokens, padded_rows
from workers.rollout.native.decoding.state import DeviceState, PassKind, pack_tokens
from workers.rollout.native.scheduling.running import RunningBatch
from workers.rollout.native.scheduling.sequence import Sequence

triton = pytest.importorskip("triton")
from workers.rollout.native.attention import kernels  # noqa: E402

CASES = {
    "grouped heads": {},
    "odd sizes": {"heads": 6, "kv_heads": 2, "key_dim": 24, "value_dim": 40},
    "wide heads": {"heads": 2, "kv_heads": 1, "key_dim": 256, "value_dim": 256},
    "window": {"window": 70},
    "soft cap and sinks": {"softcap": 1.5, "sinks": True, "window": 3},
}
KERNELS = ("_store", "_attend", "_merge", "_copy")
INTERPRETED = pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run for real here")


def problem(device, dtype, heads=4, kv_heads=2, key_dim=16, value_dim=16, sinks=False, **features):
    """Slots that no row has written hold NaN."""
    torch.manual_seed(0)
    lengths, page_size = torch.tensor([1, 64, 65, 190], device=device), 64
    table = torch.randperm(12, device=device).view(4, 3) + 1
    cache = LayerCache(CacheShape(kv_heads, key_dim, value_dim), page_size, dtype, torch.device(device))
    cache.allocate(13)
    for tensor in (cache.keys, cache.values):
        tensor.fill_(torch.nan)
        for pages, length in zip(table, lengths, strict=True):
            at = torch.arange(length - 1, device=device)
            tensor[pages[at // page_size] * page_size + at % page_size] = torch.randn_like(tensor[: len(at)])
    shapes = [(4, heads, key_dim), (4, kv_heads, key_dim), (4, kv_heads, value_dim), (heads,)]
    query, key, value, scores = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    call = AttentionCall(query, key, value, ScoreRule(key_dim**-0.5, sinks=scores if sinks else None, **features))
    return call, cache, reference.PagedRows(table, lengths, page_size)


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        pytest.param("cpu", torch.float32, 1e-5, marks=INTERPRETED),
        pytest.param("cpu", torch.float16, 5e-3, marks=INTERPRETED),  # the interpreter has no bfloat16
        pytest.param("cuda", torch.float32, 1e-4, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 4e-2, marks=pytest.mark.gpu(bfloat16=True)),
    ],
)
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_paged_attention_matches_its_reference(case, splits, device, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(kernels, "_MOST_SPLITS", splits)
    ours, theirs = (problem(device, dtype, **CASES[case]) for _ in range(2))
    got, want = kernels.paged_attention(*ours), reference.paged_attention(*theirs)
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)
    for name in ("keys", "values"):
        torch.testing.assert_close(getattr(ours[1], name), getattr(theirs[1], name), atol=0, rtol=0, equal_nan=True)


def copy_problem(device, dtype):
    """Layers of unlike widths, one of which is no power of two. Some tokens are copied twice."""
    torch.manual_seed(0)
    shapes = [CacheShape(2, 16, 16), CacheShape(3, 24, 40), CacheShape(8, 128, 128)]
    caches = [LayerCache(shape, 16, dtype, torch.device(device)) for shape in shapes]
    for cache in caches:
        cache.allocate(4)
        cache.keys.normal_()
        cache.values.normal_()
    return caches, *torch.tensor([[16, 17, 18, 16, 63], [32, 33, 34, 48, 0]], device=device)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param("cpu", torch.float32, marks=INTERPRETED),
        pytest.param("cpu", torch.float16, marks=INTERPRETED),
        pytest.param("cuda", torch.float32, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu(bfloat16=True)),
    ],
)
def test_the_copy_of_slots_matches_its_reference(device, dtype):
    ours, theirs = (copy_problem(device, dtype) for _ in range(2))
    kernels.copy_slots(*ours)
    copy_slots(*theirs)
    for got, want in zip(ours[0], theirs[0], strict=True):
        assert torch.equal(got.keys, want.keys) and torch.equal(got.values, want.values)
        assert torch.equal(got.values[48], got.values[16])


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=INTERPRETED), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_drafts_tokens_attend_in_one_pass_as_they_do_one_at_a_time(device, monkeypatch):
    """The four tokens are of one sequence, and cross into a new page."""
    monkeypatch.setattr(kernels, "_MOST_SPLITS", 1)
    (call, ours, paged), (_, theirs, _) = (problem(device, torch.float32) for _ in range(2))
    table, lengths = paged.table[3:].repeat(4, 1), torch.arange(63, 67, device=device)
    got = kernels.paged_attention(call, ours, reference.PagedRows(table, lengths, 64))
    for at in range(4):
        one = AttentionCall(call.query[at : at + 1], call.key[at : at + 1], call.value[at : at + 1], call.rule)
        want = reference.paged_attention(one, theirs, reference.PagedRows(table[:1], lengths[at : at + 1], 64))
        torch.testing.assert_close(got[at], want[0], atol=1e-4, rtol=1e-4)


def test_a_graphs_padding_rows_touch_only_the_scratch_page():
    call, cache, paged = problem("cpu", torch.float32)
    want = reference.paged_attention(call, cache, paged)
    before = cache.keys.clone()
    batch, state = RunningBatch(4), DeviceState(4, 320, 64, torch.device("cpu"))
    for pages, length in zip(paged.table.tolist(), paged.lengths.tolist(), strict=True):
        sequence = Sequence(Request(length, [3] * length, SamplingParams(1), 0))
        sequence.pages = pages
        batch.add(sequence)
    decode = batch.plan_pass(batch.unfinished_rows(), None)
    state.update(decode)
    packed, kind = torch.from_numpy(pad_tokens(pack_tokens(decode))), PassKind(320, truncates=False, penalises=False)
    inputs = state.read(packed, kind)
    lengths, table = inputs.lengths, inputs.table
    state.advance(inputs, torch.ones(8, dtype=torch.int64))
    assert state.read(packed, kind).lengths.tolist() == [2, 65, 66, 191, 1, 1, 1, 1]
    padded = [torch.cat([tensor, tensor]) for tensor in (call.query, call.key, call.value)]
    got = reference.paged_attention(AttentionCall(*padded, call.rule), cache, reference.PagedRows(table, lengths, 64))
    assert got.isfinite().all() and torch.allclose(got[:4], want)
    torch.testing.assert_close(cache.keys[64:], before[64:], equal_nan=True)
    assert all(rows <= padded_rows(rows) < max(1.25 * rows, rows + 8) for rows in range(1, 1025))
    assert len({padded_rows(rows) for rows in range(1, 1025)}) == 24


class CompileInsteadOfLaunch:
    """Compiles a kernel for an H100 with the arguments of a real call."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **constants):
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource
        from triton.runtime.jit import mangle_type

        signature = dict(zip(self.kernel.arg_names, map(mangle_type, arguments), strict=False))
        source = ASTSource(self.kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        built = triton.compile(source, target=GPUTarget("cuda", 90, 32))
        assert built.asm["cubin"] and built.metadata.shared <= 99 * 1024  # what the smallest recent GPUs have
        print(self.kernel.__name__)


def compile_kernels():
    for name in KERNELS:
        setattr(kernels, name, CompileInsteadOfLaunch(getattr(kernels, name)))
    qwen3 = {"heads": 16, "kv_heads": 8, "key_dim": 128, "value_dim": 128}
    for dtype, case in [(torch.bfloat16, qwen3), (torch.bfloat16, CASES["soft cap and sinks"])]:
        kernels.paged_attention(*problem("cpu", dtype, **case))
    kernels.copy_slots(*copy_problem("cpu", torch.bfloat16))
    kernels._MOST_SPLITS = 1
    for dtype, case in [(torch.bfloat16, CASES["wide heads"]), (torch.float32, CASES["odd sizes"])]:
        kernels.paged_attention(*problem("cpu", dtype, **case))


def test_the_kernels_compile_for_an_h100(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", f"from {__name__} import compile_kernels; compile_kernels()"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [done.stdout.split().count(name) for name in KERNELS] == [8, 4, 2, 1]
