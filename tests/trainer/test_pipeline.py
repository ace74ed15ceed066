"""Pipelined runs and partial rollouts, on shared workers."""

import json
import random
import time
from collections import deque
from functools import partial
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import toy_task
from rlcore.errors import RunStopped
from tests.support.episodes import single_turn
from tests.support.modeling import plain
from tests.support.modeling.models import open_plain
from tests.support.settings import sums, write_rows
from tests.support.workers import ReusableWorker, engine_weights, read_lines, samples, weights
from trainer.export import export_checkpoint, open_checkpoint
from trainer.rollout.balance import Balance, advice
from trainer.rollout.staleness import StalenessTracker
from trainer.update.learner import PolicyGradientLearner

LEARNING = ["actor.optim.lr=0.001", "trainer.total_training_steps=3"]
PARTIAL = "pipeline.partial_rollouts=true"
TIES_ON_ODD = """
import zlib
def compute_score(solution_str, ground_truth, **_):
    return 0 if int(ground_truth) % 2 else zlib.crc32(solution_str.encode()) % 97 / 96
"""
COUNTS_A_LETTER = """
def compute_score(solution_str, **_):
    return solution_str.count("e")
"""


@pytest.fixture
def engines(group_of):
    return [group_of(1, number=1), group_of(1, number=2)]


@pytest.fixture
def damped_adam(group_of, workers):
    """With its usual epsilon, Adam turns the rounding in a gradient that all but cancels into a step."""

    def damp(_):
        torch.optim.AdamW = partial(torch.optim.AdamW, eps=1e-5)

    def restore(_):
        torch.optim.AdamW = torch.optim.AdamW.func

    group_of(workers).call(ReusableWorker.run, damp)
    yield
    group_of(workers).call(ReusableWorker.run, restore)


def groups_of(folder, steps):
    return [sorted({sample["group"] for sample in samples(folder, step)}) for step in steps]


@pytest.mark.parametrize(
    ("overrides", "workers"),
    [
        ("algorithm.adv_estimator=remax", 2),
        ("algorithm.filter_groups.enable=true model.lora_rank=2 actor.use_kl_loss=true", 1),
        ("algorithm.filter_groups.enable=true algorithm.filter_groups.max_num_gen_batches=1", 1),
    ],
)
def test_with_no_lag_the_weights_are_the_hybrid_engines(run, engines, damped_adam, model_path, overrides, workers):
    common = [*LEARNING, *overrides.split(), "rollout.checkpoint_engine.update_weights_bucket_megabytes=0.02"]
    options = {"workers": workers, "reward": TIES_ON_ODD}
    hybrid = run(*common, name="hybrid", **options)
    want = load_file(hybrid / "final/model.safetensors")
    assert (
        max((want[name] - old).abs().max() for name, old in load_file(f"{model_path()}/model.safetensors").items())
        > 1e-4
    )
    for name, more in {"pipelined": engines, "partial": ()}.items():
        folder = run(*common, "pipeline.max_lag=0", *([] if more else [PARTIAL]), name=name, engines=more, **options)
        assert groups_of(folder, [1, 2, 3]) == groups_of(hybrid, [1, 2, 3])
        torch.testing.assert_close(load_file(folder / "final/model.safetensors"), want, atol=2e-6, rtol=0)
        for line in read_lines(folder / "metrics.jsonl"):
            assert line["pipeline/lag_max"] == 0 and line["pipeline/ess"] == pytest.approx(1)
        assert "score actor" not in run.calls


@pytest.mark.parametrize("mode", ["pipelined", "partial"])
def test_the_lag_is_bounded_and_every_prompt_is_trained_on_once(run, engines, mode):
    settings = ["actor.optim.lr=0.003", "trainer.total_training_steps=8", "data.max_response_length=100"]
    if mode == "partial":
        folder = run(*settings, PARTIAL, "pipeline.max_lag=2", workers=2)
    else:
        folder = run(*settings, "pipeline.max_lag=2", "pipeline.weight_update_interval=2", engines=engines)
    lines = read_lines(folder / "metrics.jsonl")
    assert sorted(group for groups in groups_of(folder, range(1, 9)) for group in groups) == list(range(24))
    for step, line in enumerate(lines, 1):
        lags = [step - 1 - version for sample in samples(folder, step) for version in sample["weight_versions"]]
        assert 0 <= min(lags) <= max(lags) == line["pipeline/lag_max"] <= 2
        assert line["pipeline/lag_mean"] == pytest.approx(sum(lags) / len(lags))
        assert line["pipeline/dropped_samples"] == 0
    probes = [
        line["pipeline/probe_logprobs_diff_mean"] for line in lines if "pipeline/probe_logprobs_diff_mean" in line
    ]
    assert len(probes) == 3 and max(probes) < 1e-4
    assert max(line["pipeline/lag_max"] for line in lines) == 2 and min(line["pipeline/ess"] for line in lines) < 0.99
    used = [set(sample["weight_versions"]) for step in range(1, 9) for sample in samples(folder, step)]
    if mode == "partial":
        assert max(map(len, used)) > 1
    else:
        assert set().union(*used) <= {0, 2, 4, 6}
        assert all(line.keys() >= {"pipeline/trainer_idle_share", "pipeline/rollout_idle_share"} for line in lines)


def test_each_sides_idle_share_is_its_part_of_the_step(monkeypatch):
    """The step takes 10 s. The trainer waits 4 s for samples, and the engines have requests for 7 s."""
    clock, busy = iter([100, 104, 110]), iter([50, 57])
    monkeypatch.setattr("trainer.rollout.balance.time", SimpleNamespace(monotonic=lambda: next(clock)))
    balance = Balance(lambda: next(busy), 1, [1], 2)
    balance.begin_step()
    balance.begin_training(0)
    assert balance.end_step() == {"pipeline/trainer_idle_share": 0.4, "pipeline/rollout_idle_share": 0.3}


def second_step_under_lag(run, engines, *overrides):
    """Runs two steps on samples from the starting weights, and scores the second step's with plain transformers.

    Returns that step's metrics, the model before it, and each token's log-prob, sampler's log-prob and GRPO advantage.
    """
    settings = ["actor.optim.lr=0.01", "pipeline.max_lag=1", "pipeline.weight_update_interval=2", *overrides]
    folder = run(*settings, "trainer.total_training_steps=2", "trainer.save_freq=1", engines=engines)
    export_checkpoint(open_checkpoint(folder / "global_step_1"), folder / "after_1")
    model = open_plain(folder / "after_1")
    second = samples(folder, 2)
    logprobs = torch.cat([plain.logprobs(model, s["prompt_ids"], s["response_ids"]) for s in second])
    sampled = torch.tensor([value for s in second for value in s["logprobs"]])
    scores = torch.tensor([s["score"] for s in second]).view(3, 4)
    advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)).flatten()
    advantages = advantages.repeat_interleave(torch.tensor([len(s["response_ids"]) for s in second]))
    return read_lines(folder / "metrics.jsonl")[1], model, logprobs, sampled, advantages


def test_under_lag_the_gradient_is_weighted_by_the_capped_ratio_to_the_sampler(run, engines):
    line, model, logprobs, sampled, advantages = second_step_under_lag(run, engines)
    ratio = (logprobs.detach() - sampled).exp()
    capped = ratio.clamp(max=2)
    assert ratio.max() > 2 and ratio.min() < 0.8
    (-capped * advantages * logprobs).mean().backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert line["actor/grad_norm"] == pytest.approx(float(gradient.norm()), rel=1e-4)
    assert line["actor/pg_loss"] == pytest.approx(float((-capped * advantages).mean()), abs=1e-5)
    assert line["actor/pg_clipfrac"] == 0
    assert line["pipeline/ess"] == pytest.approx(float(ratio.mean() ** 2 / ratio.square().mean()), abs=1e-5)
    assert line["rollout_corr/rollout_is_mean"] == pytest.approx(float(capped.mean()), abs=1e-5)
    assert "timing_s/old_log_prob" not in line


def test_under_lag_the_kl_in_the_reward_is_the_trainers_own(run, engines, tmp_path):
    """The samples are from the reference's weights, so the sampler's log-probs would give a KL of 0."""
    line, _, logprobs, sampled, _ = second_step_under_lag(run, engines, "algorithm.use_kl_in_reward=true")
    lengths = [len(sample["response_ids"]) for sample in samples(tmp_path / "run", 2)]
    want = fmean(float(response.mean()) for response in (logprobs.detach() - sampled).split(lengths))
    assert abs(want) > 0.01
    assert line["actor/reward_kl_penalty"] == pytest.approx(want, abs=1e-5)


def test_in_bypass_mode_the_loss_clips_against_the_samplers_logprobs(run, engines):
    bypass = "algorithm.rollout_correction.bypass_mode=true"
    line, _, logprobs, sampled, advantages = second_step_under_lag(run, engines, bypass)
    ratio = (logprobs.detach() - sampled).exp()
    loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
    loss = torch.where(advantages < 0, loss.minimum(-3 * advantages), loss)
    assert line["actor/pg_loss"] == pytest.approx(float(loss.mean()), abs=1e-5)
    assert line["pipeline/ess"] == pytest.approx(float(ratio.mean() ** 2 / ratio.square().mean()), abs=1e-5)
    assert line["pipeline/ess"] < 0.99


def test_validation_has_the_weights_of_its_own_step(run, engines, group_of, tmp_path):
    held_out = [f"data.val_files={write_rows(tmp_path, sums(5), 'test')}", f"trainer.validation_data_dir={tmp_path}/v"]
    lagging = ["pipeline.max_lag=3", "pipeline.weight_update_interval=4", "data.max_response_length=60"]
    run(*LEARNING, *held_out, *lagging, "trainer.test_freq=2", engines=engines)
    for step in (0, 2, 3):
        assert {v for s in read_lines(tmp_path / f"v/{step}.jsonl") for v in s["weight_versions"]} == {step}
    (trained,) = group_of(1).call(ReusableWorker.run, weights)
    for engine in engines:
        (held,) = engine.call(ReusableWorker.run, engine_weights)
        torch.testing.assert_close({name: held[name] for name in trained}, trained, atol=0, rtol=0)


def test_a_group_stays_on_one_engine_and_the_engines_share_the_work(run, engines, monkeypatch):
    seen = [[], []]
    for engine, requests in zip(engines, seen, strict=True):

        def noted(method, given, stream=engine.stream, requests=requests, **options):
            requests.extend(tuple(request.prompt_ids) for request in given)
            return stream(method, given, **options)

        monkeypatch.setattr(engine, "stream", noted)
    run("pipeline.max_lag=0", "data.train_batch_size=6", engines=engines)
    assert [len(requests) for requests in seen] == [12, 12] and not set(seen[0]) & set(seen[1])


@pytest.mark.parametrize("resumed_as", ["pipelined", "synchronous"])
def test_a_resume_draws_again_the_prompts_that_were_under_way(run, engines, monkeypatch, resumed_as):
    settings, learn = ["trainer.total_training_steps=5", "trainer.save_freq=2"], PolicyGradientLearner.learn

    def failing(self, step, given):
        return learn(self, step, given) if step < 3 else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PolicyGradientLearner, "learn", failing)
        run(*settings, "data.max_response_length=100", engines=engines)
    folder = run(*settings, engines=engines if resumed_as == "pipelined" else ())
    assert len(json.loads((folder / "global_step_2/checkpoint.json").read_text())["progress"]["pending"]) == 6
    assert sorted(group for groups in groups_of(folder, range(1, 6)) for group in groups) == list(range(15))


def test_a_full_queue_drops_the_oldest_and_counts_them(run, engines, monkeypatch):
    learn = PolicyGradientLearner.learn

    def slow(self, step, given):
        time.sleep(0.7)
        return learn(self, step, given)

    monkeypatch.setattr(PolicyGradientLearner, "learn", slow)
    dropping = ["pipeline.when_full=drop_oldest", "pipeline.max_lag=-1", "pipeline.max_queued=3"]
    folder = run(*dropping, "trainer.total_training_steps=4", "trainer.save_freq=4", engines=engines)
    lines, progress = (
        read_lines(folder / "metrics.jsonl"),
        json.loads((folder / "global_step_4/checkpoint.json").read_text())["progress"],
    )
    dropped = sum(line["pipeline/dropped_samples"] for line in lines)
    assert 0 < dropped == 4 * (6 * progress["epoch"] + progress["place"] - 12)
    assert max(line["pipeline/queue_depth"] for line in lines) == 3


def test_a_probe_finds_an_engine_that_keeps_old_weights(run, engines):
    def ignore_later_weights(worker):
        load = worker.generator.engine.core.load_weights
        worker.generator.engine.core.load_weights = lambda buckets, version: (
            deque(buckets, maxlen=0) if version else load(buckets, version)
        )

    start = engines[0].call

    def sabotaged(method, *arguments):
        result = start(method, *arguments)
        if method is ReusableWorker.load:
            start(ReusableWorker.run, ignore_later_weights)
        return result

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunStopped, match=r"(?s)at step 2.*not reaching"):
        patch.setattr(engines[0], "call", sabotaged)
        run("actor.optim.lr=0.003", "trainer.total_training_steps=3", engines=engines[:1])


@pytest.mark.parametrize(("dropped_mean", "warnings"), [(100, 0), (160, 1)])
def test_the_log_says_once_if_long_answers_are_dropped_more(caplog, dropped_mean, warnings):
    rng = random.Random(0)

    def groups(mean):
        lengths = (1 + int(rng.expovariate(1 / mean)) for _ in range(16))
        episodes = [single_turn(tokens=length) for length in lengths]
        return [episodes[i::4] for i in range(4)]

    log = StalenessTracker()
    for step in range(1, 60):
        for group in groups(dropped_mean):
            log.drop(group)
        log.measure(step, groups(100))
    assert [record.msg.code for record in caplog.records] == ["long_answers_dropped"] * warnings


@pytest.mark.parametrize(
    ("trainer_idle", "engines_idle", "split", "workers", "words"),
    [
        (0.7, 0.0, 4, 8, "pipeline.rollout_gpus=6 and not 4, a step may be 1.5 times"),
        (0.0, 0.7, 3, 4, "pipeline.rollout_gpus=2 and not 3"),
        (0.7, 0.0, 1, 2, "No other split"),
        (0.6, 0.4, 2, 4, "take turns"),
        (0.3, 0.1, 2, 4, None),
    ],
)
def test_the_side_that_waits_gives_up_workers(trainer_idle, engines_idle, split, workers, words):
    text = advice(trainer_idle, engines_idle, split, range(1, workers), workers)
    assert words in text if words else text is None


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["remax", "grpo"])
def test_at_lag_2_a_run_learns_nearly_as_fast_as_the_synchronous_one(run, engines, estimator):
    """The mean is over steps in which the reward still climbs. Once it has levelled off, a slow run looks the same."""
    common = [
        f"algorithm.adv_estimator={estimator}",
        "data.train_batch_size=12",  # with very few prompts, two seeds differ by more than the two modes do
        "rollout.n=8",
        "actor.optim.lr=0.001",
        "trainer.total_training_steps=25",
    ]
    means = {"synchronous": [], "pipelined": []}
    for seed in range(2):
        for mode, rewards in means.items():
            folder = run(
                *common,
                f"trainer.seed={seed}",
                reward=COUNTS_A_LETTER,
                rows=sums(24),
                name=f"{mode}{seed}",
                engines=engines[:1] if mode == "pipelined" else (),
            )
            lines = read_lines(folder / "metrics.jsonl")
            curve = [line["critic/score/mean"] for line in lines]
            rewards.append(fmean(curve))
            if mode == "pipelined":
                assert fmean(line["pipeline/lag_mean"] for line in lines) > 1.5
            else:
                assert fmean(curve[15:]) > 1.5 * fmean(curve[5:15])
    print(means)
    assert fmean(means["pipelined"]) >= 0.8 * fmean(means["synchronous"])


@pytest.fixture(scope="module")
def toy_settings(tmp_path_factory):
    settings = toy_task.prepare(tmp_path_factory.mktemp("toy")) | {"trainer.test_freq": 30}
    return [f"{key}={value}" for key, value in settings.items() if key != "trainer.n_gpus_per_node"]


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["grpo", "remax"])
def test_at_lag_2_a_run_ends_nearly_as_well_as_the_synchronous_one(run, engines, toy_settings, estimator):
    ends = {"synchronous": [], "pipelined": []}
    for seed in range(3):
        for mode, scores in ends.items():
            options = {"engines": engines[:1] if mode == "pipelined" else (), "name": f"{mode}{seed}"}
            folder = run(*toy_settings, f"algorithm.adv_estimator={estimator}", f"trainer.seed={seed}", **options)
            first, *lines = read_lines(folder / "metrics.jsonl")
            scores.append(lines[-1][toy_task.HELD_OUT_REWARD])
            assert scores[-1] > first[toy_task.HELD_OUT_REWARD] + 0.3
            assert mode == "synchronous" or fmean(line["pipeline/lag_mean"] for line in lines) > 1
    assert fmean(ends["pipelined"]) > fmean(ends["synchronous"]) - 0.1, ends
