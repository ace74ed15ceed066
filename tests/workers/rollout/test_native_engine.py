"""The native engine against plain transformers, in this process. test_contract.py has what all engines share."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rlcore.settings.schema.roles import ModelSettings
from rlcore.settings.schema.rollout import RolloutSettings
from rlcore.types import Request, SamplingParams
from tests.support.modeling import plain
from tests.support.modeling.models import ARCHITECTURES, EOS, HYBRID, UNPACKABLE, make_model, open_plain
from workers.memory.device import GIB, DeviceMemory
from workers.model.architecture import inspect_architecture
from workers.model.loading import open_model
from workers.rollout.native.attention.paged_attention import paged_attention
from workers.rollout.native.build import build_native_engine
from workers.rollout.native.core import EngineCore
from workers.rollout.native.limits import Limits
from workers.rollout.native.runners import PagedRunner
from workers.rollout.native.scheduling.scheduler import Scheduler
from workers.rollout.native.scheduling.sequence import Sequence
from workers.rollout.native.sizing import CacheSizer
from workers.weight_sync.buckets import in_buckets

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def build(path, device="cpu", keeps_weights=True, **settings):
    rollout = RolloutSettings(**{"dtype": "float32", "enforce_eager": True, "max_num_seqs": 64} | settings)
    model, memory, thread = (
        open_model(ModelSettings(path=path)),
        DeviceMemory(torch.device(device), 1),
        ThreadPoolExecutor(1),
    )
    engine, _ = thread.submit(
        build_native_engine, model, rollout, 128, memory, thread, keeps_weights=keeps_weights
    ).result()
    engine.start(GIB)
    return engine


def requests_of(sampling, prompt_lengths=(1, 7, 17, 34), samples=2, shared_prefix=()):
    rng = random.Random(0)
    prompts = [[*shared_prefix, *rng.choices(range(3, 64), k=length)] for length in prompt_lengths]
    return [Request(i, prompts[i // samples], sampling, 100 + i) for i in range(len(prompts) * samples)]


async def answers(engine, requests):
    await engine.wake()
    return await asyncio.gather(*map(engine.generate, requests))


def assert_plain(model, requests, completions):
    for request, completion in zip(requests, completions, strict=True):
        tokens, logprobs = plain.sample(model, request.prompt_ids, request.sampling, request.seed)
        assert completion.token_ids == tokens
        assert completion.logprobs == pytest.approx(logprobs, abs=1e-4)
        assert completion.finish_reason == ("stop" if tokens[-1] in request.sampling.stop_ids else "length")


def weights_of(model):
    return in_buckets(model.named_parameters(), 10_000)


async def some_steps(engine, steps=3):
    """Each call takes its turn on the device's thread behind a step."""
    for _ in range(steps):
        await asyncio.sleep(0)
        await engine.abort(-1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_samples_and_logprobs_are_those_of_plain_transformers(model_path, architecture, device):
    path = model_path(architecture)
    requests = requests_of(SamplingParams(12, temperature=0.6, stop_ids=frozenset([EOS, 9])))
    engine = build(path, device)
    assert_plain(open_plain(path), requests, asyncio.run(answers(engine, requests)))
    assert (type(engine.core.runner).__name__ == "SequentialRunner") == (architecture in UNPACKABLE)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - UNPACKABLE))
def test_prompts_that_share_a_prefix_get_the_samples_that_each_would_alone(model_path, architecture, device):
    path = model_path(architecture)
    requests = requests_of(SamplingParams(4), (1, 2, 20), shared_prefix=range(3, 22))
    assert_plain(open_plain(path), requests, asyncio.run(answers(build(path, device), requests)))


def record_prefill_passes(monkeypatch):
    """Returns a list that gets the numbers of queries and of keys of each prefill pass."""
    sizes = []
    prefill = PagedRunner.prefill

    def recording(runner, prefills, keys_at_once):
        sizes.append((sum(len(each.token_ids) for each in prefills), sum(len(each.slots) for each in prefills)))
        prefill(runner, prefills, keys_at_once)

    monkeypatch.setattr(PagedRunner, "prefill", recording)
    return sizes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - UNPACKABLE - HYBRID))
def test_chunked_prefills_keep_to_the_budget_and_change_no_sample(model_path, architecture, device, monkeypatch):
    """All prompts share 16 tokens, and the first two a pass. The others end in chunks of 40, 1 and 3 tokens."""
    path = model_path(architecture)
    engine = build(path, device, max_num_batched_tokens=40)
    sizes = record_prefill_passes(monkeypatch)
    requests = requests_of(SamplingParams(2), (2, 3, 41, 42, 84), shared_prefix=range(3, 19))
    assert_plain(open_plain(path), requests, asyncio.run(answers(engine, requests)))
    assert sizes == [(19, 35), (40, 56), (40, 56), (1, 57), (40, 56), (40, 96), (3, 99)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_preempted_sequence_is_prefilled_again_in_chunks_shorter_than_the_window(model_path, device, monkeypatch):
    path = model_path("gpt_oss")
    engine = build(path, device, max_num_batched_tokens=3)
    sizes = record_prefill_passes(monkeypatch)
    requests = requests_of(SamplingParams(12), [10])

    async def scenario():
        await engine.wake()
        results = asyncio.gather(*map(engine.generate, requests))
        await some_steps(engine, 5)
        await engine.sleep()  # This preempts every sequence.
        await engine.wake()
        return await results

    assert_plain(open_plain(path), requests, asyncio.run(scenario()))
    assert max(queries for queries, _ in sizes) == 3
    assert max(keys for _, keys in sizes) > 10


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["qwen3", "mistral"])
def test_chunked_prefills_through_flash_attention_give_plain_logprobs(model_path, architecture):
    path = model_path(architecture, head_dim=16)
    engine = build(path, "cuda", dtype="bfloat16", max_num_batched_tokens=24)
    requests = requests_of(SamplingParams(4), (26, 70, 100))
    model = open_plain(path)
    for request, completion in zip(requests, asyncio.run(answers(engine, requests)), strict=True):
        want = plain.logprobs(model, request.prompt_ids, completion.token_ids)
        assert completion.logprobs == pytest.approx(want.tolist(), abs=0.1)


@pytest.mark.parametrize("device", DEVICES)
def test_one_batch_may_mix_every_kind_of_sampling(model_path, device):
    kinds = [
        SamplingParams(10, temperature=0),
        SamplingParams(10, top_k=3),
        SamplingParams(10, top_k=1000),
        SamplingParams(10, top_p=0.6),
        SamplingParams(10, repetition_penalty=1.7),
        SamplingParams(10, temperature=0, repetition_penalty=3),
        SamplingParams(10, temperature=1.4, top_k=12, top_p=0.8, repetition_penalty=1.2),
    ]
    path = model_path(vocab_size=300)
    requests = [Request(i, [5, 6, 7], kinds[i % len(kinds)], i) for i in range(3 * len(kinds))]
    assert_plain(open_plain(path), requests, asyncio.run(answers(build(path, device), requests)))


@pytest.mark.parametrize("device", DEVICES)
def test_a_full_cache_preempts_and_changes_no_sample(model_path, device, monkeypatch):
    engine, requests = build(model_path(), device), requests_of(SamplingParams(70), (20, 30), samples=3)
    monkeypatch.setattr(type(engine._sizer), "pages", lambda sizer, _: 128 // sizer.page_size + 4)
    assert_plain(open_plain(model_path()), requests, asyncio.run(answers(engine, requests)))
    assert engine.core.scheduler.preemptions > 0


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_pause_abort_and_sleep_lose_nothing(model_path, architecture):
    path, requests = model_path(architecture), requests_of(SamplingParams(40), [9], samples=3)

    async def scenario(engine):
        await engine.wake()
        first, second, third = (asyncio.ensure_future(engine.generate(request)) for request in requests)
        await some_steps(engine)
        await engine.pause()
        await engine.abort(0)
        await some_steps(engine, 50)
        await engine.abort(1)
        await engine.resume()
        await some_steps(engine)
        await engine.sleep()
        await some_steps(engine, 50)
        assert not third.done()
        await engine.wake()
        return await first, await second, await third

    first, second, third = asyncio.run(scenario(build(path)))
    whole, _ = plain.sample(open_plain(path), requests[0].prompt_ids, requests[0].sampling, requests[0].seed)
    assert first.finish_reason == "abort" and 0 < len(first.token_ids) == len(second.token_ids) < 40
    assert first.token_ids == whole[: len(first.token_ids)]
    assert_plain(open_plain(path), requests[2:], [third])


def test_sleep_frees_the_cache(model_path):
    engine = build(model_path())

    def cache_bytes():
        return sum(cache.keys.nbytes + cache.values.nbytes for cache in engine.core.runner._caches)

    asyncio.run(engine.wake())
    assert cache_bytes() > 0
    asyncio.run(engine.sleep())
    assert cache_bytes() == 0


def test_a_cpus_cache_grows_with_use_and_changes_no_sample(model_path):
    engine, requests = build(model_path()), requests_of(SamplingParams(70), (20, 30))
    assert_plain(open_plain(model_path()), requests, asyncio.run(answers(engine, requests)))
    used = sum(len(request.prompt_ids) + 70 for request in requests)
    assert used / 2 < len(engine.core.runner._caches[0].keys) < 2 * used


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_decoding_a_few_rows_at_a_time_changes_no_sample(model_path, architecture, monkeypatch):
    monkeypatch.setattr("workers.rollout.native.attention.paged_attention._SLOTS_AT_ONCE", 3 * 64)
    path, requests = model_path(architecture), requests_of(SamplingParams(12))
    assert_plain(open_plain(path), requests, asyncio.run(answers(build(path), requests)))


def test_sampling_a_few_rows_at_a_time_changes_no_sample(model_path):
    engine, requests = build(model_path()), requests_of(SamplingParams(12))
    engine.core.limits.sampled_rows = 3
    assert_plain(open_plain(model_path()), requests, asyncio.run(answers(engine, requests)))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_samples_from_the_new_weights_after_a_sync(model_path, architecture):
    engine, requests = build(model_path(architecture)), requests_of(SamplingParams(4), (5, 9))
    assert_plain(open_plain(model_path(architecture)), requests, asyncio.run(answers(engine, requests)))
    new_model = make_model(architecture, seed=1)
    new_model.set_attn_implementation("eager")
    asyncio.run(engine.load_weights(weights_of(new_model), 1))
    assert_plain(new_model, requests, asyncio.run(answers(engine, requests)))


def test_a_grown_cache_comes_back_no_larger_than_its_new_limit(model_path):
    engine, requests = build(model_path()), requests_of(SamplingParams(70), (20, 30))
    asyncio.run(answers(engine, requests))
    engine.core.allocate_cache(10)
    assert_plain(open_plain(model_path()), requests, asyncio.run(answers(engine, requests)))
    assert len(engine.core.runner._caches[0].keys) == 10 * 16


def test_no_new_request_reads_a_prefill_of_the_old_weights(model_path):
    """The second request waits, with its prompt in the prefix cache, while the weights change."""
    requests, new_model = requests_of(SamplingParams(30), [80], samples=2), make_model(seed=1)

    async def scenario(engine):
        await engine.wake()
        first, second = (asyncio.ensure_future(engine.generate(request)) for request in requests)
        await some_steps(engine)
        await engine.load_weights(weights_of(new_model), 7)
        return await first, await second, await engine.generate(requests[0])

    first, second, again = asyncio.run(scenario(build(model_path(), max_num_seqs=1)))
    assert first.weight_versions == sorted(first.weight_versions) and set(first.weight_versions) == {0, 7}
    assert second.weight_versions == [7] * 30
    assert_plain(new_model, requests[::-1], [second, again])


def test_buckets_are_bounded_and_an_oversized_tensor_goes_alone():
    tensors = [(str(i), torch.zeros(size, dtype=torch.uint8)) for i, size in enumerate([4, 5, 3, 30, 1, 9])]
    assert [[name for name, _ in bucket] for bucket in in_buckets(tensors, 10)] == [
        ["0", "1"],
        ["2"],
        ["3"],
        ["4", "5"],
    ]


def test_a_failed_step_reaches_the_caller(model_path):
    with pytest.raises(IndexError):
        asyncio.run(answers(build(model_path()), [Request(0, [9999], SamplingParams(2), 0)]))


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
def test_cuda_graphs_survive_a_moved_cache_and_new_weights(model_path, architecture):
    engine, new_model = build(model_path(architecture), "cuda", enforce_eager=False), make_model(architecture, seed=1)
    requests = requests_of(SamplingParams(80, stop_ids=frozenset([EOS])), samples=5)
    assert not engine.notes
    asyncio.run(answers(engine, requests))
    before = torch.cuda.memory_allocated()
    asyncio.run(engine.sleep())
    assert torch.cuda.memory_allocated() < before
    in_the_old_place = torch.full((2**24,), torch.nan, device="cuda")
    asyncio.run(engine.load_weights(weights_of(new_model), 1))
    new_model.set_attn_implementation("eager")
    assert_plain(new_model, requests, asyncio.run(answers(engine, requests)))
    assert in_the_old_place.isnan().all()


def test_a_cpu_decodes_a_bfloat16_model_with_attention_that_is_rounded_only_at_its_end():
    model, calls, outputs = make_model(num_hidden_layers=1).bfloat16().requires_grad_(False), [], []

    def watched(call, cache, rows):
        calls.append(call)
        outputs.append(paged_attention(call, cache, rows))
        return outputs[-1]

    architecture = inspect_architecture(model, 128)
    runner = PagedRunner(model, architecture.cache_shapes, 16, watched)
    sizer = CacheSizer(DeviceMemory(model.device, 1), runner.token_bytes, 16, 128, 1)
    core = EngineCore(model, architecture.logits, runner, Scheduler(Limits(1, 128)), sizer)
    core.allocate_cache(8)
    core.add(Sequence(Request(0, [5], SamplingParams(40), 0)))
    while not core.step():
        pass
    query, key, value = (
        torch.cat([getattr(call, name) for call in calls]).double().transpose(0, 1)
        for name in ("query", "key", "value")
    )
    exact = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    assert (torch.cat(outputs) == exact.transpose(0, 1).bfloat16()).float().mean() > 0.99
