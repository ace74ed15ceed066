"""Running ahead and drafting change no sample: the native engine with each, against itself without and plain torch."""

import asyncio
from dataclasses import replace

import pytest
import torch

from rlcore.types import Request, SamplingParams
from tests.support.engines import SIZES, byte_tokenizer, up_to_a_stop_string
from tests.support.modeling import plain
from tests.support.modeling.models import make_model, open_plain, save_model
from tests.workers.rollout.test_native_engine import DEVICES, answers, assert_plain, build, some_steps, weights_of
from tests.workers.rollout.test_native_out_of_memory import inject, unwritten_cache_is_nan  # noqa: F401
from workers.rollout.native.runners import PagedRunner
from workers.rollout.native.scheduling.sequence import Sequence

# Few tokens, so that many drafts are partly right.
SMALL_VOCABULARY = {"vocab_size": 8}
KINDS = [
    SamplingParams(24),
    SamplingParams(24, temperature=0),
    SamplingParams(24, temperature=0.3, stop_ids=frozenset([2, 7])),
    SamplingParams(24, top_k=2),
    SamplingParams(24, top_p=0.6),
    SamplingParams(24, temperature=0, repetition_penalty=3),
    SamplingParams(24, temperature=1.4, top_k=5, top_p=0.8, repetition_penalty=1.5),
]
MODES = {"ahead": (False, True), "drafts": (True, False), "both": (True, True)}


def build_in(mode, path, device="cpu", **settings):
    drafts, runs_ahead = MODES.get(mode, (False, False))
    engine = build(path, device, speculative_drafts=drafts, **settings)
    engine.core.runs_ahead = runs_ahead
    return engine


def requests_with(kinds):
    return [Request(i, [3, 4, 3 + i // 5], kind, i) for i, kind in enumerate(kinds)]


def assert_same(completions, wanted):
    for got, want in zip(completions, wanted, strict=True):
        assert got.logprobs == pytest.approx(want.logprobs, abs=1e-4)
        assert replace(got, logprobs=[], cached_tokens=0) == replace(want, logprobs=[], cached_tokens=0)


@pytest.fixture(autouse=True)
def short_buffers(monkeypatch):
    """So that they fill up in the middle of a draft, and while a step is unread."""
    monkeypatch.setattr("workers.rollout.native.scheduling.running._BUFFERED_TOKENS", 5)
    monkeypatch.setattr("workers.rollout.native.scheduling.running._BUFFERED_KEPT_IDS", 1024 + 9)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_every_kind_of_sampling_gives_the_plain_samples_and_kept_sets(model_path, mode, device):
    path = model_path(**SMALL_VOCABULARY)
    requests = requests_with([*KINDS, *(replace(kind, replay=True) for kind in KINDS)])
    engine, reference = build_in(mode, path, device), build_in("plain", path, device)
    engine.core.limits.sampled_rows = 11
    completions = asyncio.run(answers(engine, requests))
    assert_same(completions, asyncio.run(answers(reference, requests)))
    model = open_plain(path)
    assert_plain(model, requests[: len(KINDS)], completions[: len(KINDS)])
    top_two = completions[len(KINDS) + 3]
    likeliest = plain.log_distribution(model, requests[len(KINDS) + 3].prompt_ids, top_two.token_ids).topk(2).indices
    assert top_two.kept_sets.to_lists() == likeliest.sort().values.tolist()
    assert (engine.core.decode_passes < reference.core.decode_passes) == (mode != "ahead")


@pytest.mark.parametrize("device", DEVICES)
def test_the_penalty_covers_a_drafts_own_tokens(model_path, device):
    """The second answer repeats the first, so its drafts are right, and bring tokens that it has not had yet."""
    path = model_path(vocab_size=300)
    sampling = SamplingParams(30, temperature=0, repetition_penalty=5)
    requests = [Request(0, [5], sampling, 0), Request(1, [5], sampling, 0)]
    engine = build_in("both", path, device)
    first, second = (Sequence(request) for request in requests)
    asyncio.run(engine.wake())
    completions = []
    engine.core.add(first)
    for _ in range(20):
        completions += engine.core.step()
    engine.core.add(second)
    while len(completions) < 2:
        completions += engine.core.step()
    assert_plain(open_plain(path), requests, completions)
    assert engine.core.decode_passes <= 32


@pytest.mark.parametrize("architecture", ["mistral", "gpt_oss", "lfm2"])
def test_windows_sinks_and_a_model_with_a_recurrent_state_give_the_plain_samples(model_path, architecture):
    path = model_path(architecture, **SMALL_VOCABULARY)
    requests = requests_with([replace(kind, max_tokens=14) for kind in KINDS[:3]])
    engine = build_in("both", path)
    assert_plain(open_plain(path), requests, asyncio.run(answers(engine, requests)))
    assert any("speculative_drafts" in note for note in engine.notes) == (architecture == "lfm2")


@pytest.mark.parametrize("mode", MODES)
def test_a_stop_string_ends_a_response_inside_a_draft(tmp_path, mode):
    """The last request repeats the first, which has gone on past the stop string."""
    tokenizer = byte_tokenizer()
    path = save_model(tmp_path, make_model("qwen2", **SIZES))
    tokenizer.save_pretrained(path)
    whole = Request(0, [5, 6], SamplingParams(100), 1)
    tokens, _ = plain.sample(open_plain(path), whole.prompt_ids, SamplingParams(12), whole.seed)
    stop = (tokenizer.decode([token for token in tokens if token < len(tokenizer)]),)
    engine = build_in(mode, path)

    async def scenario():
        await engine.wake()
        first = asyncio.ensure_future(engine.generate(whole))
        await some_steps(engine, 20)
        before = engine.core.decode_passes
        stopped = await engine.generate(replace(whole, id=1, sampling=SamplingParams(100, stop=stop)))
        await engine.abort(0)
        await first
        return stopped, engine.core.decode_passes - before

    stopped, passes = asyncio.run(scenario())
    assert (stopped.token_ids, stopped.finish_reason) == (up_to_a_stop_string(tokenizer, tokens, stop), "stop")
    assert (passes < len(stopped.token_ids)) == (mode != "ahead")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_preemption_sleep_and_running_out_of_memory_change_no_sample(model_path, monkeypatch, mode, device):
    path = model_path(**SMALL_VOCABULARY)
    requests = requests_with([replace(kind, max_tokens=70, replay=True) for kind in KINDS[3:]])
    engine = build_in(mode, path, device)
    engine.core.limits.cache_pages = engine._sizer.fewest_pages
    scheduler = engine.core.scheduler
    wanted = asyncio.run(answers(build_in("plain", path, device), requests))
    # Memory runs out once, after the full cache has preempted a sequence.
    failures = inject(monkeypatch, PagedRunner, "decode", lambda *_: scheduler.preemptions and not failures)

    async def scenario():
        await engine.wake()
        results = asyncio.gather(*map(engine.generate, requests))
        while not failures and not results.done():
            await some_steps(engine, 1)
        assert scheduler.running
        await engine.sleep()
        await engine.wake()
        return await results

    assert_same(asyncio.run(scenario()), wanted)


@pytest.mark.parametrize("mode", MODES)
def test_weights_that_arrive_at_a_fixed_position_give_the_same_samples(model_path, mode):
    """They arrive while a step is unread, whose tokens are still the old weights'."""
    path = model_path(**SMALL_VOCABULARY)
    new_model = make_model(seed=1, **SMALL_VOCABULARY)
    request = Request(0, [3, 4, 5, 3, 4], SamplingParams(50, temperature=0.3), 0)

    def run(engine, steps):
        core = engine.core
        asyncio.run(engine.wake())
        core.add(Sequence(request))
        for _ in range(steps):
            core.step()
        core.load_weights(weights_of(new_model), 1)
        while not (finished := core.step()):
            pass
        return finished[0]

    got = run(build_in(mode, path), steps=12)
    position = got.weight_versions.count(0)
    assert position == 12 if mode == "ahead" else 12 < position < 50
    assert_same([got], [run(build_in("plain", path), steps=position)])


def test_a_request_that_is_aborted_while_a_step_is_unread_leaves_its_row_to_the_next(model_path):
    path = model_path()
    requests = [Request(i, [5 + i, 6], SamplingParams(9), i) for i in range(3)]
    engine = build_in("ahead", path, max_num_seqs=2)
    core = engine.core
    asyncio.run(engine.wake())
    for request in requests:
        core.add(Sequence(request))
    for _ in range(4):
        core.step()
    (aborted,) = core.abort(0)
    finished = [completion for _ in range(10) for completion in core.step()]
    whole, _ = plain.sample(open_plain(path), requests[0].prompt_ids, requests[0].sampling, 0)
    assert aborted.token_ids == whole[:3]
    assert_plain(open_plain(path), requests[1:], finished)


def test_a_rollout_is_the_same_bit_for_bit_whatever_the_engine_ran_before(model_path):
    """As a resumed run needs."""
    path = model_path(**SMALL_VOCABULARY)
    requests = requests_with([replace(kind, for_training=True) for kind in KINDS * 3])
    used, fresh = (build_in("both", path, max_num_seqs=18) for _ in range(2))
    asyncio.run(answers(used, requests[:4:-1]))
    asyncio.run(used.load_weights(weights_of(open_plain(path)), 0))
    before = used.core.decode_passes
    assert asyncio.run(answers(used, requests)) == asyncio.run(answers(fresh, requests))
    assert used.core.decode_passes - before == fresh.core.decode_passes


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [False, True])
def test_cuda_graphs_give_the_eager_samples_and_never_wait_for_the_stream(model_path, drafts):
    path = model_path("qwen3", **SMALL_VOCABULARY)
    requests = requests_with([replace(kind, replay=True) for kind in KINDS * 3])
    wanted = asyncio.run(answers(build_in("plain", path, "cuda"), requests))
    engine = build(path, "cuda", enforce_eager=False, speculative_drafts=drafts)
    assert not engine.notes
    assert_same(asyncio.run(answers(engine, requests)), wanted)
    torch.cuda.set_sync_debug_mode("error")  # The graphs have been captured, and the prompts are cached.
    try:
        assert_same(asyncio.run(answers(engine, requests)), wanted)
    finally:
        torch.cuda.set_sync_debug_mode("default")
