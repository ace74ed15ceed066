"""The native engine on models with recurrent layers, against plain transformers on one sequence at a time."""

import asyncio
import random

import pytest
import torch

from rlcore.types import Request, SamplingParams
from tests.support.modeling import plain
from tests.support.modeling.hybrid_models import HYBRIDS, make_hybrid
from tests.support.modeling.models import open_plain
from tests.workers.rollout.test_native_engine import DEVICES, answers, build, requests_of, some_steps, weights_of
from tests.workers.rollout.test_native_out_of_memory import inject, unwritten_cache_is_nan  # noqa: F401
from tests.workers.rollout.test_native_prefix_cache import run_episodes
from workers.memory.device import DeviceMemory
from workers.rollout.native.decoding.graphs import pad_tokens
from workers.rollout.native.decoding.state import pack_tokens
from workers.rollout.native.recurrent import LayerStates
from workers.rollout.native.scheduling.states import FEWEST_STATES, RESERVED_STATES
from workers.rollout.native.sizing import CacheSizer


@pytest.fixture(autouse=True)
def unwritten_states_are_nan(monkeypatch):
    grow = LayerStates.grow

    def grow_with_nan(layer, slots):
        written = max(RESERVED_STATES, *map(len, layer.tensors.values()))
        grow(layer, slots)
        for tensor in layer.tensors.values():
            tensor[written:] = torch.nan

    monkeypatch.setattr(LayerStates, "grow", grow_with_nan)


@torch.no_grad()
def assert_as_alone(model, requests, completions):
    """Each token is the one that the request's own random number picks from plain transformers' distribution."""
    for request, completion in zip(requests, completions, strict=True):
        tokens = completion.token_ids
        distribution = plain.log_distribution(model, request.prompt_ids, tokens)
        rng = random.Random(request.seed)
        assert tokens == [int((row.double().exp().cumsum(0) <= rng.random()).sum()) for row in distribution]
        assert completion.logprobs == pytest.approx(distribution[range(len(tokens)), tokens].tolist(), abs=1e-4)
        assert len(tokens) == request.sampling.max_tokens or tokens[-1] in request.sampling.stop_ids


def assert_answers_as_alone(engine, path, requests):
    assert_as_alone(open_plain(path), requests, asyncio.run(answers(engine, requests)))


@pytest.mark.parametrize("device", DEVICES)
def test_64_sequences_take_one_model_pass_a_token_and_get_the_samples_that_each_would_alone(hybrid_path, device):
    path = hybrid_path("qwen3_5")
    engine = build(path, device)
    lengths = range(1, 81, 5)
    requests = requests_of(SamplingParams(10), lengths, samples=4)
    passes = []
    engine.core.model.register_forward_pre_hook(
        lambda _, __, arguments: passes.append(arguments["input_ids"].numel()), with_kwargs=True
    )
    assert_answers_as_alone(engine, path, requests)
    assert passes == [engine.core.prefilled_tokens] + [64] * 10
    assert engine.core.prefilled_tokens <= sum(lengths) - len(lengths)  # a group's prompt is prefilled once


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", HYBRIDS)
def test_chunked_prefills_start_from_the_state_after_a_shared_prefix(hybrid_path, architecture, device):
    path = hybrid_path(architecture)
    engine = build(path, device, max_num_batched_tokens=80)
    lengths = (1, 2, 3, 20, 7, 11, 58)
    shared = [*range(3, 64), *range(3, 8)]
    assert_answers_as_alone(engine, path, requests_of(SamplingParams(3), lengths, shared_prefix=shared))
    assert engine.core.prefilled_tokens == len(shared) + sum(lengths) - len(lengths)

    engine = build(path, device, max_num_batched_tokens=13)
    assert_answers_as_alone(engine, path, requests_of(SamplingParams(2), (15, 41), samples=1))


@pytest.mark.parametrize("device", DEVICES)
def test_an_episodes_next_turn_starts_from_the_state_in_which_the_last_one_ended(hybrid_path, device):
    engine = build(hybrid_path(), device)
    requests, completions, given = run_episodes(engine, episodes=3, turns=4)
    assert_as_alone(open_plain(hybrid_path()), requests, completions)
    assert engine.core.prefilled_tokens == given - 3


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_the_state_after_a_stop_token_serves_the_next_turn_whether_or_not_that_token_was_fed(hybrid_path, runs_ahead):
    engine = build(hybrid_path())
    engine.core.runs_ahead = runs_ahead
    sampling = SamplingParams(30, stop_ids=frozenset(range(20)))
    requests = requests_of(sampling, (5, 18))
    first = asyncio.run(answers(engine, requests))
    assert {completion.finish_reason for completion in first} == {"stop"}
    turns = [
        Request(r.id, [*r.prompt_ids, *c.token_ids, 7, 8], sampling, r.id) for r, c in zip(requests, first, strict=True)
    ]
    second = asyncio.run(answers(engine, turns))
    assert_as_alone(open_plain(hybrid_path()), requests + turns, first + second)
    assert [len(r.prompt_ids) - c.cached_tokens for r, c in zip(turns, second, strict=True)] == [3 - runs_ahead] * 4


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize(("pages", "states"), [(10, 20), (100, FEWEST_STATES), (100, FEWEST_STATES + 2)])
def test_too_few_pages_or_states_change_no_sample(hybrid_path, monkeypatch, pages, states, runs_ahead):
    monkeypatch.setattr(CacheSizer, "pages", lambda *_: pages)
    monkeypatch.setattr(CacheSizer, "states", lambda *_: states)
    engine = build(hybrid_path())
    engine.core.runs_ahead = runs_ahead
    assert_answers_as_alone(engine, hybrid_path(), requests_of(SamplingParams(36 if pages == 10 else 4), (14, 30), 3))
    assert (engine.core.scheduler.preemptions > 0) == (pages == 10)


def test_abort_and_sleep_lose_nothing_and_sleep_frees_the_states(hybrid_path):
    engine = build(hybrid_path())
    requests = requests_of(SamplingParams(20), [9], samples=3)

    def state_bytes():
        return sum(tensor.nbytes for layer in engine.core.runner.states.layers for tensor in layer.tensors.values())

    async def scenario():
        await engine.wake()
        first, second = (asyncio.ensure_future(engine.generate(request)) for request in requests[:2])
        await some_steps(engine)
        await engine.abort(0)
        third = asyncio.ensure_future(engine.generate(requests[2]))  # It takes the row of the first.
        await some_steps(engine)
        assert state_bytes() > 0
        await engine.sleep()
        assert state_bytes() == 0 and not second.done()
        await engine.wake()
        assert (await first).finish_reason == "abort"
        return await second, await third

    assert_as_alone(open_plain(hybrid_path()), requests[1:], asyncio.run(scenario()))


def test_a_running_sequence_keeps_its_state_across_new_weights_and_no_other_gets_it(hybrid_path):
    engine = build(hybrid_path())
    new_model = make_hybrid("qwen3_5_text", seed=1)
    requests = requests_of(SamplingParams(20), [20])

    async def scenario():
        await engine.wake()
        results = asyncio.gather(*map(engine.generate, requests))
        await some_steps(engine)
        await engine.load_weights(weights_of(new_model), 1)
        across, _ = await results
        later = [requests[0], Request(1, requests[0].prompt_ids + across.token_ids + [5], SamplingParams(3), 1)]
        return across, later, await answers(engine, later)

    across, later, completions = asyncio.run(scenario())
    assert_as_alone(new_model, later, completions)
    switch = across.weight_versions.index(1)
    assert switch > 0
    want = plain.logprobs_across(open_plain(hybrid_path()), new_model, later[0].prompt_ids, across.token_ids, switch)
    assert across.logprobs == pytest.approx(want.tolist(), abs=1e-4)


def test_running_out_of_memory_between_two_layers_states_changes_no_sample(hybrid_path, monkeypatch):
    engine = build(hybrid_path())
    calls = iter(range(10**6))
    failures = inject(monkeypatch, LayerStates, "advance", lambda *_: next(calls) in (0, 11))
    assert_answers_as_alone(engine, hybrid_path(), requests_of(SamplingParams(8), (7, 20)))
    assert len(failures) == 2


def test_the_padding_of_compiled_passes_and_a_few_states_at_a_time_change_no_sample(hybrid_path, monkeypatch):
    monkeypatch.setattr("workers.rollout.native.recurrent.STATE_BYTES_AT_ONCE", 3000)
    monkeypatch.setattr("workers.rollout.native.decoding.decoder.pack_tokens", lambda d: pad_tokens(pack_tokens(d)))
    engine = build(hybrid_path())
    engine.core.runner._pads_prefills = True
    assert engine.core.runner.states._rows_at_once == 2
    assert_answers_as_alone(engine, hybrid_path(), requests_of(SamplingParams(4), (9, 9, 9, 9, 4)))


@pytest.mark.parametrize("state_bytes", [0, 100, 50_000, 3_000_000])
@pytest.mark.parametrize("planned", [2**24, 2**26, 2**28])
def test_the_pages_and_the_states_share_the_planned_bytes(state_bytes, planned):
    sizer = CacheSizer(DeviceMemory(torch.device("cpu"), 1), 1000, 16, 2048, 4096, state_bytes)
    pages = sizer.pages(planned)
    used = pages * 16 * 1000 + sizer.states(pages) * state_bytes
    assert planned - state_bytes - 16 * 1000 < used <= planned


@pytest.mark.slow
def test_compiled_layers_are_not_compiled_again_for_other_requests(hybrid_path):
    torch.compiler.reset()
    engine = build(hybrid_path())
    engine.core.runner._pads_prefills = True
    for layer in engine.core.model.model.layers:
        layer.forward = torch.compile(layer.forward, dynamic=True, backend="eager")
    assert_answers_as_alone(engine, hybrid_path(), requests_of(SamplingParams(3), (9, 20, 30), samples=3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_answers_as_alone(engine, hybrid_path(), requests_of(SamplingParams(3), (80, 90, 7, 4, 5)))


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["qwen3_5_text", "lfm2"])
def test_cuda_graphs_decode_a_hybrid_model_before_and_after_a_sleep(hybrid_path, architecture):
    engine = build(hybrid_path(architecture), "cuda", enforce_eager=False)
    assert not engine.notes
    for _ in range(2):
        assert_answers_as_alone(engine, hybrid_path(architecture), requests_of(SamplingParams(70), (7, 34), samples=5))
        asyncio.run(engine.sleep())
