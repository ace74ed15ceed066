"""What `RolloutEngine` promises, on every engine, against plain transformers."""

import asyncio
import random
from contextlib import suppress
from dataclasses import replace
from functools import cache

import psutil
import pytest
import torch
from transformers import GenerationConfig

from rlcore.types import Request, SamplingParams
from tests.support.engines import DEVICE, EXTERNAL, LONGEST, SIZES, byte_tokenizer, on, running, up_to_a_stop_string
from tests.support.modeling import plain
from tests.support.modeling.models import EOS, make_model, save_model
from workers.weight_sync.buckets import WeightSyncError, in_buckets

pytestmark = pytest.mark.contract
ROUNDING = 2e-4 if DEVICE == "cpu" else 1e-2  # the engines' CUDA kernels multiply float32 as TF32


@cache
def policy(seed):
    """Its embeddings are tied, and the engines fuse its attention's weights and biases, and its MLP's."""
    return make_model("qwen2", seed, tie_word_embeddings=True, **SIZES)


def weights_of(model, leave_out=None):
    """In many buckets, so that the parts of a fused parameter come apart."""
    tensors = ((name, tensor) for name, tensor in model.named_parameters() if name != leave_out)
    return [list(bucket) for bucket in in_buckets(tensors, 70_000)]


@pytest.fixture(
    scope="module",
    params=[pytest.param(("native", 1), id="native"), *(on(name, span) for name in EXTERNAL for span in (1, 2))],
)
def started(request, cluster, tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("policy"), policy(9))
    byte_tokenizer().save_pretrained(folder)
    GenerationConfig(do_sample=True, top_k=1, repetition_penalty=1.5, max_new_tokens=2).save_pretrained(folder)
    with running(*request.param, folder, "rollout.top_p=0.9") as engine:  # so that vLLM starts ready to record
        engine.name = request.param[0]
        yield engine


@pytest.fixture
def engine(started):
    """Awake, with `policy(0)` as version 0."""

    async def reset():
        await started.sleep()
        await started.load_weights(weights_of(policy(0)), 0)
        await started.wake()
        await started.resume()

    asyncio.run(reset())
    return started


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 128), k=length)


def requests_of(sampling, count=4, length=9):
    return [Request(i, prompt(length, i // 2), sampling, 2**62 + i) for i in range(count)]


def answers(engine, requests):
    async def gather():
        return await asyncio.gather(*map(engine.generate, requests))

    return asyncio.run(gather())


@torch.no_grad()
def distribution(model, request, completion):
    return plain.log_distribution(model, request.prompt_ids, completion.token_ids, request.sampling.temperature or 1)


def assert_scored_by(model, requests, completions):
    for request, completion in zip(requests, completions, strict=True):
        want = distribution(model, request, completion)[range(len(completion.token_ids)), completion.token_ids]
        assert completion.request_id == request.id
        assert completion.logprobs == pytest.approx(want.tolist(), abs=ROUNDING)


async def under_way(engine, requests):
    """Starts long requests, and returns their tasks once a short one that came after them has finished."""
    tasks = [asyncio.ensure_future(engine.generate(request)) for request in requests]
    await asyncio.sleep(0)
    for number in (1000, 1001):  # one through each member
        await engine.generate(Request(number, [5], SamplingParams(3), 0))
    return tasks


@pytest.mark.parametrize("temperature", [0.6, 1.0, 0])
def test_logprobs_are_the_models_at_the_sampling_temperature(engine, temperature):
    requests = [Request(i, prompt(n), SamplingParams(20, temperature), i) for i, n in enumerate([1, 7, 33, 130])]
    completions = answers(engine, requests)
    assert_scored_by(policy(0), requests, completions)
    for request, completion in zip(requests, completions, strict=True):
        assert completion.finish_reason == "length" and completion.weight_versions == [0] * 20
        if temperature == 0:
            assert completion.token_ids == distribution(policy(0), request, completion).argmax(1).tolist()


def test_draws_follow_the_model_and_not_its_generation_config(engine):
    requests = [Request(i, [5, 6], SamplingParams(1, temperature=1.5), i) for i in range(1000)]
    counts = torch.tensor([c.token_ids[0] for c in answers(engine, requests)]).bincount(minlength=128)
    want = plain.log_distribution(policy(0), [5, 6], [0], 1.5)[0].detach().exp() * len(requests)
    counts, want = (each[want.argsort()].view(8, 16).sum(1) for each in (counts, want))
    assert ((counts - want) ** 2 / want).sum() < 24.3  # chi-squared's 99.9th percentile at 7 degrees


def test_a_seed_gives_one_sample_whatever_else_is_in_the_batch(engine):
    requests = [Request(i, prompt(9), SamplingParams(16), 2**62 + i) for i in range(8)]
    together = [completion.token_ids for completion in answers(engine, requests)]
    assert len(set(map(tuple, together))) == 8
    assert [answers(engine, [request])[0].token_ids for request in requests[2:4]] == together[2:4]


def test_truncation_and_the_penalty_act(engine):
    requests = requests_of(SamplingParams(30, top_k=3)) + [
        replace(r, id=r.id + 4) for r in requests_of(SamplingParams(30, top_p=0.5))
    ]
    for request, completion in zip(requests, answers(engine, requests), strict=True):
        probs = distribution(policy(0), request, completion).exp()
        likelier = probs * (probs > probs[range(30), completion.token_ids][:, None] + ROUNDING)
        assert likelier.count_nonzero(1).max() < 3 if request.sampling.top_k > 0 else likelier.sum(1).max() < 0.5
    free, penalised = answers(
        engine, [Request(i, [5], SamplingParams(60, 0, repetition_penalty=1 + i), 0) for i in (0, 1)]
    )
    assert len(set(penalised.token_ids)) > len(set(free.token_ids))


def assert_replayable(engine, model, request, completion):
    """The log-probs are those of the distribution that was sampled, as far as the engine reports it."""
    sampling, tokens = request.sampling, completion.token_ids
    starts = completion.penalty_starts or [0] * len(tokens)
    assert bool(completion.penalty_starts) == (engine.name == "sglang" and sampling.repetition_penalty != 1)
    if engine.name == "sglang" and sampling.top_k < 1:
        sampling = replace(sampling, top_p=1.0)
    with torch.no_grad():
        by_start = {s: plain.sampled_distribution(model, request.prompt_ids, tokens, sampling, s) for s in set(starts)}
    want = torch.stack([by_start[start][place] for place, start in enumerate(starts)])
    assert completion.logprobs == pytest.approx(
        want[range(len(tokens)), tokens].tolist(), abs=max(ROUNDING, 1e-3 * (want.shape[1] > 1024))
    )
    if request.sampling.truncates:
        kept = [[] if row.isfinite().all() else row.isfinite().nonzero()[:, 0].tolist() for row in want]
        assert completion.kept_sets.to_lists() == kept
    else:
        assert completion.kept_sets is None


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.8},
        {"top_k": 5},
        {"repetition_penalty": 1.1},
        {"top_k": 5, "repetition_penalty": 1.5, "temperature": 0.7},
    ],
    ids=str,
)
def test_a_replay_has_the_kept_sets_and_the_logprobs_that_were_sampled_from(engine, options):
    requests = requests_of(SamplingParams(12, replay=True, **options), count=2)
    unrecorded = [Request(2, prompt(9), SamplingParams(12), 0), Request(3, prompt(9), SamplingParams(12, 0), 0)]
    completions = answers(engine, requests + unrecorded)
    for request, completion in zip(requests, completions, strict=False):
        assert_replayable(engine, policy(0), request, completion)
    assert_scored_by(policy(0), unrecorded, completions[2:])


def test_a_replay_spans_a_sleep_and_ends_with_a_stop_string(engine):
    sampling = SamplingParams(120, top_k=5, repetition_penalty=1.3, replay=True)

    async def interrupted():
        tasks = await under_way(engine, requests)
        await engine.sleep()
        await engine.load_weights(weights_of(policy(0)), 0)
        await engine.wake()
        return await asyncio.gather(*tasks)

    requests = requests_of(sampling, count=1)
    completions = asyncio.run(interrupted())
    requests.append(Request(1, prompt(9), replace(sampling, stop=(".",)), 0))
    completions += answers(engine, requests[1:])
    assert completions[1].finish_reason == "stop"
    for request, completion in zip(requests, completions, strict=True):
        assert_replayable(engine, policy(0), request, completion)


@pytest.mark.parametrize("kind", [pytest.param(("native", 1), id="native"), on("vllm", slow=True)])
def test_a_kept_set_of_over_1024_ids_is_not_recorded(kind, cluster, tmp_path):
    model = make_model("qwen2", 0, **SIZES | {"vocab_size": 2048})
    # The same top-p keeps a few tokens at the low temperature, and most of them at the high one.
    requests = [Request(i, prompt(9), SamplingParams(6, t, top_p=0.9, replay=True), i) for i, t in enumerate([0.2, 2])]

    async def start():
        await engine.load_weights(weights_of(model), 0)
        await engine.wake()
        await engine.resume()

    with running(*kind, save_model(tmp_path, model), "rollout.top_p=0.9") as engine:
        engine.name = kind[0]
        asyncio.run(start())
        sharp, flat = answers(engine, requests)
    assert sharp.kept_sets.sizes.all() and not flat.kept_sets.sizes.any()
    for request, completion in zip(requests, (sharp, flat), strict=True):
        assert_replayable(engine, model, request, completion)


def test_a_response_ends_at_the_requests_stop_tokens_and_no_other(engine):
    requests = requests_of(SamplingParams(100, temperature=2), count=8)
    whole = [completion.token_ids for completion in answers(engine, requests)]
    stop = 77
    assert any(EOS in tokens[: [*tokens, stop].index(stop)] for tokens in whole) and any(stop in t for t in whole)
    requests = [replace(r, sampling=replace(r.sampling, stop_ids=frozenset([stop]))) for r in requests]
    completions = answers(engine, requests)
    for tokens, completion in zip(whole, completions, strict=True):
        assert completion.token_ids == tokens[: [*tokens, stop].index(stop) + 1]
        assert completion.finish_reason == ("stop" if stop in tokens else "length")
    assert_scored_by(policy(0), requests, completions)


def with_stop(request, *strings):
    return replace(request, sampling=replace(request.sampling, stop=strings))


@pytest.mark.parametrize(
    "stop",
    [["s.b", "t.c", "u.d", ".fx", ".gy"], ["\u00e9a", "b\u00e9", "\u20ac"], ["<|call|>"], ["</tool"], ["never"]],
    ids=["across tokens", "multi-byte", "special token", "inside an added token", "absent"],
)
def test_a_response_ends_with_the_token_that_completes_a_stop_string(engine, stop):
    tokenizer = byte_tokenizer()
    in_prompt = tokenizer.convert_tokens_to_ids(["<|call|>", "</tool_call>", "as."])
    requests = [Request(i, prompt(6, i) + in_prompt, SamplingParams(60, temperature=2), i) for i in range(16)]
    whole = [completion.token_ids for completion in answers(engine, requests)]
    wanted = [up_to_a_stop_string(tokenizer, tokens, stop) for tokens in whole]
    assert any(wanted) == (stop != ["never"])
    completions = answers(engine, [with_stop(request, *stop) for request in requests])
    for tokens, want, completion in zip(whole, wanted, completions, strict=True):
        assert (completion.token_ids, completion.finish_reason) == ((want, "stop") if want else (tokens, "length"))
        assert completion.weight_versions == [0] * len(completion.token_ids)
    assert_scored_by(policy(0), requests, completions)


def stopping_at(engine, request, length):
    """`request` with a stop string that spells all of its first `length` tokens, and the tokens that it should get."""
    tokenizer = byte_tokenizer()
    (whole,) = answers(engine, [replace(request, sampling=replace(request.sampling, max_tokens=length))])
    text = tokenizer.decode([token for token in whole.token_ids if token < len(tokenizer)])
    return with_stop(request, text), up_to_a_stop_string(tokenizer, whole.token_ids, [text])


def test_a_stop_string_ends_the_generation_and_wins_over_the_length(engine):
    request, want = stopping_at(engine, Request(0, prompt(9), SamplingParams(500), 3), 5)
    shorter = replace(request, id=1, sampling=SamplingParams(200))

    async def scenario():
        tasks = [asyncio.ensure_future(engine.generate(each)) for each in (shorter, request)]
        first, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await engine.abort(1)
        return first == {tasks[1]}, *await asyncio.gather(*tasks)

    ended_first, aborted, completion = asyncio.run(scenario())
    assert ended_first and aborted.finish_reason == "abort" and completion.token_ids == want
    (exact,) = answers(engine, [replace(request, sampling=replace(request.sampling, max_tokens=len(want)))])
    assert (exact.token_ids, exact.finish_reason) == (want, "stop")


@pytest.mark.parametrize("interruption", ["pause", "sleep", "sync"])
def test_a_stop_string_is_matched_across_an_interruption(engine, interruption):
    request, want = stopping_at(engine, Request(0, prompt(9), SamplingParams(400), 3), 150)

    async def scenario():
        (task,) = await under_way(engine, [request])
        if interruption != "sync":
            await getattr(engine, interruption)()
        assert not task.done()
        await engine.load_weights(weights_of(policy(0)), 1)
        await engine.wake()
        await engine.resume()
        return await task

    completion = asyncio.run(scenario())
    assert (completion.token_ids, completion.finish_reason) == (want, "stop")
    assert len(completion.weight_versions) == len(want) and set(completion.weight_versions) == {0, 1}
    assert_scored_by(policy(0), [request], [completion])


@pytest.mark.parametrize("stop_string", [False, True])
def test_an_episodes_next_turn_finds_its_prefix_in_the_cache_until_a_sync(engine, stop_string):
    request = Request(0, prompt(100), SamplingParams(70), 3, episode=0)
    if stop_string:  # so the first turn ends by an abort
        request, _ = stopping_at(engine, replace(request, sampling=SamplingParams(300)), 70)
        asyncio.run(engine.load_weights(weights_of(policy(0)), 0))
    turns = [request]
    completions = answers(engine, turns)
    for turn in (1, 2, 3):
        if turn == 3:
            asyncio.run(engine.load_weights(weights_of(policy(0)), 0))
        context = turns[-1].prompt_ids + completions[-1].token_ids + prompt(10, turn)
        turns.append(Request(turn, context, SamplingParams(40), turn, episode=0))
        completions += answers(engine, turns[-1:])
    assert completions[0].cached_tokens == completions[3].cached_tokens == 0
    for turn in (1, 2):
        seen = len(turns[turn].prompt_ids) - 10
        assert seen - 32 <= completions[turn].cached_tokens <= seen  # vLLM keeps whole blocks
    assert_scored_by(policy(0), turns, completions)


def test_the_longest_sequence_is_whole_and_a_longer_one_is_refused(engine):
    requests = [
        Request(0, prompt(LONGEST - 1), SamplingParams(1), 0),
        Request(1, prompt(LONGEST - 12), SamplingParams(12), 0),
    ]
    assert [len(completion.token_ids) for completion in answers(engine, requests)] == [1, 12]
    with pytest.raises(ValueError, match=rf"1 \+ {LONGEST} tokens"):
        answers(engine, [Request(0, [4], SamplingParams(LONGEST), 0)])


def test_an_abort_returns_the_tokens_so_far(engine):
    requests = requests_of(SamplingParams(500), count=2)

    async def scenario():
        tasks = await under_way(engine, requests)  # so a late request joins a running batch, too
        await asyncio.gather(engine.abort(0), engine.abort(1), engine.abort(99))
        return await asyncio.gather(*tasks)

    completions = asyncio.run(scenario())
    assert all(c.finish_reason == "abort" and 0 < len(c.token_ids) < 500 for c in completions)
    assert_scored_by(policy(0), requests, completions)


@pytest.mark.parametrize("stop", ["pause", "sleep"])
def test_requests_wait_out_a_pause_or_sleep_and_lose_nothing(engine, stop):
    requests = requests_of(SamplingParams(120))
    unbroken = answers(engine, requests)

    async def scenario():
        tasks = await under_way(engine, requests[:2])
        await getattr(engine, stop)()
        tasks += [asyncio.ensure_future(engine.generate(request)) for request in requests[2:]]
        done, _ = await asyncio.wait(tasks, timeout=0.5)
        assert not done
        await engine.abort(3)
        if stop == "sleep":
            await engine.load_weights(weights_of(policy(0)), 0)
        await (engine.resume() if stop == "pause" else engine.wake())
        return await asyncio.gather(*tasks)

    *completions, aborted = asyncio.run(scenario())
    assert [c.token_ids for c in completions] == [c.token_ids for c in unbroken[:3]]
    assert (aborted.token_ids, aborted.finish_reason) == ([], "abort")
    assert_scored_by(policy(0), requests[:3], completions)


@pytest.mark.parametrize("asleep", [False, True])
def test_new_weights_arrive_and_no_cache_outlives_the_old(engine, asleep):
    requests = requests_of(SamplingParams(8), length=200)
    answers(engine, requests)

    async def sync():
        if asleep:
            await engine.sleep()
        await engine.load_weights(weights_of(policy(1)), 7)
        await engine.wake()

    asyncio.run(sync())
    completions = answers(engine, requests)
    assert all(completion.weight_versions == [7] * 8 for completion in completions)
    assert_scored_by(policy(1), requests, completions)


def test_an_answer_goes_on_under_new_weights_with_the_cache_that_it_had(engine):
    (request,) = requests_of(SamplingParams(150), count=1, length=70)
    sibling = replace(request, id=2, sampling=SamplingParams(8))

    async def scenario():
        (task,) = await under_way(engine, [request])
        await engine.load_weights(weights_of(policy(1)), 1)
        return await asyncio.gather(task, engine.generate(sibling))

    completion, late = asyncio.run(scenario())
    old = completion.weight_versions.count(0)
    assert 0 < old < 150 and completion.weight_versions == [0] * old + [1] * (150 - old)
    want = plain.logprobs_across(policy(0), policy(1), request.prompt_ids, completion.token_ids, old)
    assert completion.logprobs == pytest.approx(want.tolist(), abs=ROUNDING)
    from_a_new_cache = distribution(policy(1), request, completion)[range(150), completion.token_ids]
    assert (from_a_new_cache - want)[old:].abs().max() > 0.1
    assert_scored_by(policy(1), [sibling], [late])


def test_a_sync_that_misses_or_invents_a_tensor_names_it_and_the_next_works(engine):
    missed = "model.layers.1.self_attn.k_proj.weight"
    with pytest.raises(WeightSyncError, match=f"left out {missed}"):
        asyncio.run(engine.load_weights(weights_of(policy(1), leave_out=missed), 1))
    with pytest.raises(WeightSyncError, match=r"no parameter model\.extra"):
        asyncio.run(engine.load_weights([[("model.extra", torch.zeros(3))]], 1))
    asyncio.run(engine.load_weights(weights_of(policy(1)), 1))
    assert_scored_by(policy(1), requests := requests_of(SamplingParams(8)), answers(engine, requests))


def test_a_parameter_of_the_engines_that_no_tensor_reaches_is_named(engine, monkeypatch):
    """As when the engine has a parameter that transformers' model lacks."""
    if engine.name == "native":
        pytest.skip("its model is transformers' own")
    for member in engine.members:
        monkeypatch.delitem(member._shapes, "model.norm.weight")
    with pytest.raises(WeightSyncError, match=r"no tensor reached its model\.norm\.weight"):
        asyncio.run(engine.load_weights(weights_of(policy(1), leave_out="model.norm.weight"), 1))


@pytest.mark.parametrize(
    "case",
    [
        on(name, 2, embeddings, slow=(name, embeddings) != ("vllm", "untied"))
        for name in EXTERNAL
        for embeddings in ("untied", "tied")
    ],
)
def test_a_rank_whose_vocabulary_is_all_padding_takes_a_sync(cluster, tmp_path, case):
    """The engines pad 20 tokens to 64 before they split them, which leaves the second rank no real row."""
    name, devices, embeddings = case
    sizes = SIZES | {"vocab_size": 20, "tie_word_embeddings": embeddings == "tied"}
    models = [make_model("qwen2", seed, **sizes) for seed in range(2)]
    requests = [Request(i, [3, 19, 4, 11], SamplingParams(12, temperature=i % 2), i) for i in range(4)]
    with running(name, devices, save_model(tmp_path, models[0])) as engine:
        for version, model in enumerate(models):
            asyncio.run(engine.load_weights(weights_of(model), version))
            asyncio.run(engine.wake())
            assert_scored_by(model, requests, answers(engine, requests))

        missed = "model.embed_tokens.weight" if embeddings == "tied" else "lm_head.weight"
        for member in engine.members:
            del member._shapes[missed]
        with pytest.raises(WeightSyncError, match=f"no tensor reached its {missed}"):
            asyncio.run(engine.load_weights(weights_of(models[0], leave_out=missed), 2))


@pytest.mark.gpu
def test_sleep_frees_the_cards_memory_at_every_step(engine):
    def free_after(*calls):
        for call in calls:
            asyncio.run(call)
        return torch.cuda.mem_get_info()[0]

    asleep = []
    for step in range(4):
        awake = free_after(engine.load_weights(weights_of(policy(0)), step), engine.wake())
        answers(engine, requests_of(SamplingParams(8)))
        asleep.append(free_after(engine.sleep()))
        assert asleep[-1] > awake
    assert max(asleep[1:]) - min(asleep[1:]) < 2**25


def test_an_engine_listens_on_loopback_alone(engine):
    answers(engine, requests_of(SamplingParams(2), count=1))
    listening = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            listening |= {c.laddr.ip for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
