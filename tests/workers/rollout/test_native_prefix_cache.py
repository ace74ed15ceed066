"""The native engine's prefix cache: what it saves, and that the samples stay those of plain transformers."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rlcore.settings.schema.roles import ModelSettings
from rlcore.types import Request, SamplingParams
from tests.support.modeling import plain
from tests.support.modeling.models import ARCHITECTURES, HYBRID, UNPACKABLE, make_model, open_plain
from tests.workers.rollout.test_native_engine import DEVICES, answers, assert_plain, build, some_steps, weights_of
from tests.workers.rollout.test_native_out_of_memory import inject, unwritten_cache_is_nan  # noqa: F401
from workers.memory.device import GIB, DeviceMemory
from workers.model.architecture import inspect_architecture
from workers.rollout.native.core import EngineCore
from workers.rollout.native.engine import NativeEngine
from workers.rollout.native.limits import Limits
from workers.rollout.native.prefill import PrefillPass
from workers.rollout.native.runners import PagedRunner
from workers.rollout.native.scheduling.scheduler import Scheduler
from workers.rollout.native.sizing import CacheSizer
from workers.rollout.stop_strings import StopMatchers

PROMPT = list(range(3, 24))


def run_episodes(engine, episodes, turns, prompt_length=13, tool_tokens=10):
    """Returns all requests, their completions, and how many prompt and tool tokens the episodes had."""
    requests, completions = [], []

    async def episode(number):
        rng = random.Random(number)
        prompt = [3, 4, 5, *rng.choices(range(3, 64), k=prompt_length - 3)]
        for turn in range(turns):
            request = Request(number, prompt, SamplingParams(rng.randint(1, 4)), 100 * number + turn)
            completions.append(await engine.generate(request))
            requests.append(request)
            prompt = prompt + completions[-1].token_ids + rng.choices(range(3, 64), k=tool_tokens)

    async def all_episodes():
        await engine.wake()
        await asyncio.gather(*map(episode, range(episodes)))

    asyncio.run(all_episodes())
    return requests, completions, episodes * (prompt_length + (turns - 1) * tool_tokens)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("page_size", [16, 64])
def test_an_episode_of_eight_turns_prefills_its_prompt_and_tool_tokens_once(model_path, monkeypatch, page_size, device):
    monkeypatch.setattr("workers.rollout.native.build.PAGE_SIZE", {device: page_size})
    engine = build(model_path(), device)
    requests, completions, given = run_episodes(engine, episodes=1, turns=8)
    assert_plain(open_plain(model_path()), requests, completions)
    assert engine.core.prefilled_tokens == given - 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - UNPACKABLE - HYBRID))
def test_episodes_that_take_turns_in_the_engine_keep_their_prefixes_and_samples(model_path, architecture, device):
    """The later passes read more keys than they may hold at once."""
    path = model_path(architecture)
    engine = build(path, device, max_num_seqs=2, max_num_batched_tokens=30)
    requests, completions, given = run_episodes(engine, episodes=3, turns=3)
    assert_plain(open_plain(path), requests, completions)
    assert engine.core.prefilled_tokens < given


def test_a_model_that_cannot_be_paged_prefills_every_turn_whole(model_path):
    engine = build(model_path("mamba"))
    requests, completions, _ = run_episodes(engine, episodes=1, turns=3)
    assert_plain(open_plain(model_path("mamba")), requests, completions)
    assert engine.core.prefilled_tokens == sum(len(request.prompt_ids) - 1 for request in requests)


def test_episodes_that_do_not_fit_in_the_cache_together_get_the_same_samples(model_path):
    engine = build(model_path())
    engine.core.limits.cache_pages = engine._sizer.fewest_pages
    requests, completions, given = run_episodes(engine, episodes=4, turns=5)
    assert_plain(open_plain(model_path()), requests, completions)
    assert engine.core.prefilled_tokens > given
    assert engine.core.runner.allocated_pages == engine._sizer.fewest_pages


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the kernels for real here")
def test_the_triton_kernel_decodes_from_shared_and_copied_pages(model_path):
    pytest.importorskip("triton")
    from workers.rollout.native.attention import kernels

    model = make_model("mistral", num_hidden_layers=1).requires_grad_(False)
    architecture = inspect_architecture(model, 128)
    runner = PagedRunner(model, architecture.cache_shapes, 16, kernels.paged_attention, kernels.copy_slots)
    sizer = CacheSizer(DeviceMemory(model.device, 1), runner.token_bytes, 16, 128, 2)
    core = EngineCore(model, architecture.logits, runner, Scheduler(Limits(2, 128)), sizer)
    engine = NativeEngine(
        core,
        sizer,
        ThreadPoolExecutor(1),
        keeps_weights=True,
        stop_matchers=StopMatchers(ModelSettings(path=model_path())),
    )
    engine.start(GIB)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_MOST_SPLITS", 1)
        requests, completions, given = run_episodes(engine, episodes=2, turns=2, prompt_length=18, tool_tokens=2)
    reference = make_model("mistral", num_hidden_layers=1)
    reference.set_attn_implementation("eager")
    assert_plain(reference, requests, completions)
    assert core.prefilled_tokens < given


def next_turn(request, completion):
    return Request(request.id, [*request.prompt_ids, *completion.token_ids, 7, 8], SamplingParams(3), 1)


@pytest.mark.parametrize("ending", ["length", "abort"])
def test_a_request_that_ran_across_a_weight_sync_leaves_no_keys_behind(model_path, ending):
    engine, new_model = build(model_path()), make_model(seed=1)
    request = Request(0, PROMPT, SamplingParams(40), 0)

    async def scenario():
        await engine.wake()
        running = asyncio.ensure_future(engine.generate(request))
        await some_steps(engine)
        await engine.load_weights(weights_of(new_model), 1)
        if ending == "abort":
            await some_steps(engine)
            await engine.abort(0)
        return await running

    first = asyncio.run(scenario())
    assert first.finish_reason == ending and set(first.weight_versions) == {0, 1}
    switch = first.weight_versions.count(0)
    kept_cache = plain.logprobs_across(open_plain(model_path()), new_model, PROMPT, first.token_ids, switch)
    assert first.logprobs == pytest.approx(kept_cache.tolist(), abs=1e-4)
    requests = [next_turn(request, first)]
    assert_plain(new_model, requests, asyncio.run(answers(engine, requests)))


def test_training_reuses_its_own_prefixes_and_none_that_a_validation_left(model_path):
    engine, prefilled = build(model_path()), []
    for version in (1, 2):
        asyncio.run(engine.load_weights(weights_of(make_model()), version))
        for for_training in (False, False, True, True):
            before = engine.core.prefilled_tokens
            asyncio.run(answers(engine, [Request(0, PROMPT, SamplingParams(1, for_training=for_training), 0)]))
            prefilled.append(engine.core.prefilled_tokens - before)
    assert prefilled == [len(PROMPT) - 1, 0] * 4


def test_an_aborted_request_is_continued_without_a_prefill(model_path):
    engine, request = build(model_path()), Request(0, PROMPT, SamplingParams(90), 0)

    async def scenario():
        await engine.wake()
        running = asyncio.ensure_future(engine.generate(request))
        await some_steps(engine)
        await engine.abort(0)
        return await running

    requests = [Request(0, PROMPT + asyncio.run(scenario()).token_ids, SamplingParams(3), 1)]
    assert_plain(open_plain(model_path()), requests, asyncio.run(answers(engine, requests)))
    assert engine.core.prefilled_tokens == len(PROMPT) - 1


@pytest.mark.parametrize("event", ["sleep", "out of memory", "error"])
def test_nothing_is_reused_from_a_cache_that_was_freed_or_half_written(model_path, monkeypatch, event):
    engine, request = build(model_path()), Request(0, PROMPT, SamplingParams(3), 0)
    requests = [next_turn(request, *asyncio.run(answers(engine, [request])))]
    if event == "sleep":
        asyncio.run(engine.sleep())
    elif event == "out of memory":
        failures = inject(monkeypatch, PrefillPass, "attend", lambda *_: not failures)
    else:
        with pytest.raises(IndexError):  # The pass fails before it writes any key of the good request.
            asyncio.run(answers(engine, [*requests, Request(1, [9999, 5], SamplingParams(1), 0)]))
    before = engine.core.prefilled_tokens
    assert_plain(open_plain(model_path()), requests, asyncio.run(answers(engine, requests)))
    assert engine.core.prefilled_tokens - before == len(requests[0].prompt_ids) - 1
