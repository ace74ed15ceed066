"""The native engine shrinks its work when it runs out of memory, and its samples stay those of plain transformers."""

import asyncio
import contextlib
import random
import weakref
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from rlcore.errors import UserError
from rlcore.types import SamplingParams
from tests.support.modeling import plain
from tests.support.modeling.models import open_plain
from tests.workers.rollout.test_native_engine import DEVICES, answers, build, requests_of
from workers.rollout.native.cache import LayerCache
from workers.rollout.native.decoding.graphs import GraphedDecode
from workers.rollout.native.decoding.state import PassKind
from workers.rollout.native.limits import Limits
from workers.rollout.native.prefill import PrefillPass
from workers.rollout.native.runners import PagedRunner
from workers.rollout.native.sampling import plain as plain_sampler

REQUESTS = requests_of(SamplingParams(5, top_p=0.9), (7, 20, 34), samples=3)


@cache
def plain_samples(path):
    model = open_plain(path)
    return [plain.sample(model, request.prompt_ids, request.sampling, request.seed) for request in REQUESTS]


def assert_answers_are_plain(engine, path):
    completions = asyncio.run(answers(engine, REQUESTS))
    for completion, (tokens, logprobs) in zip(completions, plain_samples(path), strict=True):
        assert completion.token_ids == tokens
        assert completion.logprobs == pytest.approx(logprobs, abs=1e-4)


def inject(monkeypatch, owner, name, fails):
    """Makes a method run out of memory after its work, if `fails(*arguments)`. Returns a list of the failures."""
    method = getattr(owner, name)
    failures = []

    def failing(*arguments, **keywords):
        result = method(*arguments, **keywords)
        if fails(*arguments):
            failures.append(name)
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return result

    monkeypatch.setattr(owner, name, failing)
    return failures


def shrinks(caplog):
    return [r.getMessage() for r in caplog.records if r.levelname == "WARNING" and r.name.startswith("workers.")]


@pytest.fixture(autouse=True)
def unwritten_cache_is_nan(monkeypatch):
    """A new cache often gets the old one's memory, whose contents would hide a prefill that was skipped."""
    grow = LayerCache.grow

    def grow_with_nan(cache, pages):
        slots = len(cache.keys)
        grow(cache, pages)
        cache.keys[slots:] = torch.nan
        cache.values[slots:] = torch.nan

    monkeypatch.setattr(LayerCache, "grow", grow_with_nan)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("owner", "name", "fails", "limit", "value"),
    [
        (PrefillPass, "attend", lambda row, *_: len(row.token_ids) > 30, "prefill_tokens", 29),
        (PagedRunner, "decode", lambda _, inputs: len(inputs.rows) > 4, "sequences", 4),
        (plain_sampler, "_inverse_cdf", lambda weights, _: len(weights) > 2, "sampled_rows", 2),
    ],
    ids=["prefill", "decoding", "sampling"],
)
def test_the_work_that_failed_shrinks_for_good(
    model_path, monkeypatch, caplog, owner, name, fails, limit, value, device
):
    monkeypatch.setattr("workers.rollout.native.limits._SMALL_SIZE", {"prefill": 1, "decoding": 1, "sampling": 1})
    engine = build(model_path(), device)
    expected = replace(engine.core.limits, **{limit: value})
    failures = inject(monkeypatch, owner, name, fails)
    assert_answers_are_plain(engine, model_path())
    assert engine.core.limits == expected
    assert len(shrinks(caplog)) == len(failures)
    assert f"at most {value} " in shrinks(caplog)[-1]

    failures.clear()
    asyncio.run(engine.sleep())
    assert_answers_are_plain(engine, model_path())
    assert not failures


@pytest.mark.parametrize("device", DEVICES)
def test_a_cache_that_cannot_be_allocated_shrinks_for_good(model_path, monkeypatch, caplog, device):
    """On a CPU the cache grows during a step, and is allocated at that size at the next wake."""
    engine = build(model_path(), device)
    fewest = engine._sizer.fewest_pages
    room = fewest + 6
    failures = inject(monkeypatch, LayerCache, "grow", lambda _, pages: pages > room)
    assert_answers_are_plain(engine, model_path())
    assert fewest < engine.core.limits.cache_pages <= room

    asyncio.run(engine.sleep())
    room = fewest
    asyncio.run(engine.wake())
    assert engine.core.runner.allocated_pages == fewest
    assert len(shrinks(caplog)) == len(failures) >= 2

    failures.clear()
    asyncio.run(engine.sleep())
    assert_answers_are_plain(engine, model_path())
    assert not failures


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("architecture", "seed"), [*(("gemma2", seed) for seed in range(6)), ("lfm2", 0), ("lfm2", 1)])
def test_failures_at_random_moments_change_no_sample(model_path, monkeypatch, caplog, architecture, seed, device):
    """They strike between layers, page copies and groups of sampled rows, and so leave work half done."""
    path = model_path(architecture)
    engine = build(path, device, max_num_batched_tokens=25)
    engine.core.limits.sampled_rows = 4
    rng = random.Random(seed)

    def fails(*_):
        return len(shrinks(caplog)) < 3 and engine.core.scheduler.running > 1 and rng.random() < 0.1

    first_layer = engine.core.model.model.layers[0]
    places = [
        (first_layer, "forward"),
        (LayerCache, "store"),
        (PagedRunner, "prepare"),
        (plain_sampler, "_inverse_cdf"),
    ]
    failures = [inject(monkeypatch, owner, name, fails) for owner, name in places]
    assert_answers_are_plain(engine, path)
    assert len(shrinks(caplog)) == sum(map(len, failures)) > 0


def test_the_failed_steps_tensors_are_freed_before_memory_is_released(model_path, monkeypatch):
    engine = build(model_path())
    tensors = []
    alive_at_release = []

    def fails(_, logits):
        tensors.append(weakref.ref(logits))
        return len(tensors) == 1

    inject(monkeypatch, plain_sampler, "_inverse_cdf", fails)
    monkeypatch.setattr(type(engine._sizer.memory), "release", lambda _: alive_at_release.append(tensors[0]()))
    assert_answers_are_plain(engine, model_path())
    assert alive_at_release == [None]


@pytest.mark.parametrize(
    ("owner", "name", "fails", "stage"),
    [
        (LayerCache, "grow", lambda _, pages: pages > 0, "cache allocation"),
        (PrefillPass, "attend", lambda *_: True, "prefill"),
        (PagedRunner, "decode", lambda *_: True, "decoding"),
        (plain_sampler, "_inverse_cdf", lambda *_: True, "sampling"),
    ],
)
def test_a_single_sequence_that_cannot_run_is_a_user_error(model_path, monkeypatch, owner, name, fails, stage):
    engine = build(model_path())
    with monkeypatch.context() as patch:
        inject(patch, owner, name, fails)
        with pytest.raises(UserError, match=f"in {stage}, even for a single sequence"):
            asyncio.run(answers(engine, REQUESTS))
    assert engine.core.step() == []
    assert engine.core.scheduler.running == 0


def test_a_small_batch_takes_memory_from_the_cache_before_it_is_halved():
    limits = Limits(sequences=1024, prefill_tokens=8192)
    limits.shrink("decoding", 600, sequences=600, cache_pages=1000, fewest_pages=50)
    assert limits == Limits(sequences=300, prefill_tokens=8192)
    limits.shrink("decoding", 2, sequences=2, cache_pages=1000, fewest_pages=50)
    assert limits == Limits(sequences=300, prefill_tokens=8192, cache_pages=750)
    limits.shrink("decoding", 2, sequences=2, cache_pages=50, fewest_pages=50)
    assert limits.sequences == 1


def test_no_capture_uses_a_memory_pool_whose_graphs_are_gone(monkeypatch):
    """Stands in for torch's graphs, with its rule that a pool can be shared only while one of its graphs is alive."""
    graphs = weakref.WeakSet()
    capturing = False
    out_of_memory = False

    class Graph:
        def pool(self):
            return self.handle

        def replay(self):
            pass

    @contextlib.contextmanager
    def capture(graph, pool, capture_error_mode):
        nonlocal capturing
        assert pool is None or pool in {other.handle for other in graphs}
        graph.handle = pool or object()
        graphs.add(graph)
        capturing = True
        try:
            yield
        finally:
            capturing = False

    def decode(packed, kind):
        if capturing and out_of_memory:
            raise torch.OutOfMemoryError
        return packed

    def run(rows):
        graphed(np.ones((4, rows)), PassKind(2, truncates=False, penalises=False))

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    graphed = GraphedDecode(decode, torch.device("cpu"))
    for _ in range(2):
        out_of_memory = True
        with pytest.raises(torch.OutOfMemoryError):
            run(20)
        out_of_memory = False
        run(10)
        run(3)
        assert len(graphs) == 2
        assert len({graph.handle for graph in graphs}) == 1
        graphed.drop()
        assert not graphs


@pytest.mark.gpu
def test_running_out_of_memory_inside_a_graph_capture_changes_no_sample(model_path, monkeypatch):
    engine = build(model_path("qwen3"), "cuda", enforce_eager=False)

    def fails(call, *_):
        if torch.cuda.is_current_stream_capturing() and len(call.query) > 8:
            torch.empty(2**45, dtype=torch.uint8, device="cuda")  # A real failure of the allocator.

    inject(monkeypatch, engine.core.runner, "_attention", fails)
    assert_answers_are_plain(engine, model_path("qwen3"))
    assert engine.core.limits.cache_pages is not None
    assert [tokens for tokens, _ in engine.core.decoder._graphs._graphs] == [8]
