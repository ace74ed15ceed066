"""ReMax, PPO and rollout correction through the whole driver, against plain transformers."""

import zlib

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from rlcore.errors import UserError
from rlcore.types import SamplingParams
from tests.support.modeling import plain
from tests.support.modeling.models import EOS, make_model, make_tokenizer, open_plain, save_model
from tests.support.workers import read_lines, samples, stale_engine
from workers.cluster.group import WorkerGroup


def noise(ids):
    return zlib.crc32(make_tokenizer().decode([t for t in ids if t < 50], skip_special_tokens=True).encode()) % 5 / 4


def norm_after(loss, model):
    model.zero_grad()
    loss.backward()
    return float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))


@pytest.mark.parametrize("workers", [1, 2])
def test_remax_takes_a_greedy_baseline_from_the_same_pass(run, model_path, monkeypatch, group_of, workers):
    passes, stream = [], WorkerGroup.stream
    monkeypatch.setattr(WorkerGroup, "stream", lambda *call, **k: passes.append(len(call[2])) or stream(*call, **k))
    folder = run("algorithm.adv_estimator=remax", "rollout.n=2", workers=workers)
    model, terms, baselines = open_plain(model_path()), [], []
    for sample in samples(folder):
        greedy, _ = plain.sample(model, sample["prompt_ids"], SamplingParams(12, 0, stop_ids=frozenset([EOS])), 0)
        baselines.append(noise(greedy))
        terms.append(
            (baselines[-1] - sample["score"]) * plain.logprobs(model, sample["prompt_ids"], sample["response_ids"])
        )
    (metrics,) = read_lines(folder / "metrics.jsonl")
    assert (
        passes == [9] and len(terms) == 6 and metrics["critic/greedy_score/mean"] == pytest.approx(sum(baselines) / 6)
    )
    assert metrics["actor/grad_norm"] == pytest.approx(norm_after(torch.cat(terms).mean(), model), rel=1e-4)


def plain_ppo(path, folder, steps, lr):
    """On the samples of a run. Yields each step's two gradient norms and explained variance."""
    actor, reference, body = open_plain(path), open_plain(path), open_plain(path).base_model
    head = torch.nn.Linear(32, 1)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    critic = torch.nn.ModuleList([body, head])
    optimizers = [torch.optim.AdamW(model.parameters(), lr=lr) for model in (actor, critic)]
    for step in range(1, steps + 1):
        logprobs, values, advantages = [], [], []
        for sample in samples(folder, step):
            prompt, response = sample["prompt_ids"], sample["response_ids"]
            logprobs.append(plain.logprobs(actor, prompt, response))
            hidden = body(torch.tensor([prompt + response]), use_cache=False).last_hidden_state
            values.append(head(hidden[0, len(prompt) - 1 : -1])[:, 0])
            rewards = (-0.1 * (logprobs[-1] - plain.logprobs(reference, prompt, response))).tolist()
            rewards[-1] += sample["score"]
            later_value, later_advantage, own = 0, 0, []
            for reward, value in zip(rewards[::-1], values[-1].tolist()[::-1], strict=True):
                later_advantage = reward + 0.9 * later_value - value + 0.9 * 0.8 * later_advantage
                later_value, own = value, [later_advantage, *own]
            advantages += own
        advantages, values = torch.tensor(advantages), torch.cat(values)
        returns, whitened = advantages + values.detach(), (advantages - advantages.mean()) / advantages.std()
        actor_norm = norm_after(-(whitened * torch.cat(logprobs)).mean(), actor)
        critic_norm = norm_after((values - returns).square().mean() / 2, critic)
        for optimizer in optimizers:
            optimizer.step()
        yield actor_norm, critic_norm, float(1 - advantages.var() / (returns.var() + 1e-5))


@pytest.mark.parametrize(
    ("architecture", "workers", "kind"),
    [
        ("llama", 1, "cpu"),
        *((name, 2, "cpu") for name in ("llama", "gpt2", "bloom")),
        pytest.param("qwen3", 1, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_ppo_equals_a_plain_loop(run, model_path, architecture, workers, kind):
    path = model_path(architecture)
    folder = run(
        f"model.path={path}",
        f"critic.model.path={path}",
        "critic={optim: {lr: 0.003}, fsdp: {dtype: float32}, ppo_max_token_len_per_gpu: 40}",
        "algorithm={gamma: 0.9, lam: 0.8, use_kl_in_reward: true, kl_ctrl: {kl_coef: 0.1}}",
        "actor.optim.lr=0.003",
        "trainer.total_training_steps=3",
        workers=workers,
        kind=kind,
    )
    names = ("actor/grad_norm", "critic/grad_norm", "critic/vf_explained_var")
    for metrics, want in zip(read_lines(folder / "metrics.jsonl"), plain_ppo(path, folder, 3, 0.003), strict=True):
        assert [metrics[name] for name in names] == pytest.approx(want, rel=2e-3, abs=1e-4)
    assert metrics["critic/rewards/mean"] != metrics["critic/score/mean"]


def test_the_actor_waits_for_the_critics_warm_up(run, model_path):
    settings = [f"critic.model.path={model_path()}", "trainer.critic_warmup=3", "trainer.total_training_steps=3"]
    folder = run(*settings, "actor.use_kl_loss=true", "critic.ppo_mini_batch_size=1", "algorithm.use_pf_ppo=true")
    lines = read_lines(folder / "metrics.jsonl")
    assert [("critic/vf_loss" in m, "actor/pg_loss" in m) for m in lines] == [
        (True, False),
        (True, False),
        (True, True),
    ]
    assert run.calls.count("step") == 3 * 3 + 1 and run.calls.count("score reference") == 1


@pytest.mark.parametrize("kind", [AutoModelForSequenceClassification, AutoModelForTokenClassification])
def test_a_critic_starts_from_a_classifiers_own_head(run, model_path, tmp_path, kind):
    classifier = kind.from_pretrained(model_path("qwen2"), num_labels=1)
    classifier.save_pretrained(tmp_path / "critic")
    folder = run(f"critic.model.path={tmp_path}/critic", "critic.fsdp.dtype=float32", "critic.model.lora_rank=2")
    values = [
        classifier.score(classifier.model(torch.tensor([s["prompt_ids"] + s["response_ids"]])).last_hidden_state)[
            0, len(s["prompt_ids"]) - 1 : -1
        ]
        for s in samples(folder)
    ]
    (metrics,) = read_lines(folder / "metrics.jsonl")
    assert metrics["critic/values/max"] == pytest.approx(torch.cat(values).max().item(), abs=1e-5)


def test_a_critic_with_another_vocabulary_is_refused_before_any_model_loads(run, tmp_path):
    path = save_model(tmp_path / "critic", make_model(vocab_size=40))
    with pytest.raises(UserError, match="another vocabulary"):
        run(f"critic.model.path={path}")


@pytest.mark.parametrize("correction", ["rollout_is=token", "rollout_is=sequence", "bypass_mode=true"])
def test_rollout_correction_under_an_engine_that_lags(run, group_of, monkeypatch, correction):
    settings = ["actor.optim.lr=0.003", f"algorithm.rollout_correction.{correction}", "rollout.max_logprob_gap=10"]
    model = open_plain(run(*settings, name="first") / "final")
    stale_engine(monkeypatch, group_of(1))
    folder = run(*settings, "algorithm.rollout_correction.rollout_is_threshold=1.1", "trainer.total_training_steps=2")
    dump, terms = samples(folder, 2), []
    scores = torch.tensor([sample["score"] for sample in dump]).view(3, 4)
    advantages = ((scores - scores.mean(1, True)) / (scores.std(1, keepdim=True) + 1e-6)).flatten()
    for sample, advantage in zip(dump, advantages, strict=True):
        new = plain.logprobs(model, sample["prompt_ids"], sample["response_ids"])
        ratio = (new - torch.tensor(sample["logprobs"])).exp()
        if "bypass" in correction:
            terms.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
        else:
            terms.append(-advantage * new * (ratio if "token" in correction else ratio.prod()).detach().clamp(max=1.1))
    metrics = read_lines(folder / "metrics.jsonl")[1]
    assert metrics["actor/grad_norm"] == pytest.approx(norm_after(torch.cat(terms).mean(), model), rel=1e-3)
    assert metrics["training/rollout_probs_diff_mean"] > 1e-3
    assert "score actor" not in run.calls  # the step has one update


def test_the_old_name_of_the_cap_and_batch_normalisation_both_act(run, group_of, monkeypatch):
    settings = [
        "actor.optim.lr=0.003",
        "actor.tis_imp_ratio_cap=1.1",
        "algorithm.rollout_correction.rollout_is_batch_normalize=true",
        "rollout.max_logprob_gap=10",
    ]
    model = open_plain(run(*settings, name="first") / "final")
    stale_engine(monkeypatch, group_of(1))
    folder = run(*settings, "trainer.total_training_steps=2")
    dump = samples(folder, 2)
    scores = torch.tensor([sample["score"] for sample in dump]).view(3, 4)
    advantages = ((scores - scores.mean(1, True)) / (scores.std(1, keepdim=True) + 1e-6)).flatten()
    advantages = advantages.repeat_interleave(torch.tensor([len(sample["response_ids"]) for sample in dump]))
    logprobs = torch.cat([plain.logprobs(model, sample["prompt_ids"], sample["response_ids"]) for sample in dump])
    sampled = torch.tensor([value for sample in dump for value in sample["logprobs"]])
    weights = (logprobs.detach() - sampled).exp().clamp(max=1.1)
    assert weights.mean() < 0.95
    loss = (-advantages * logprobs * weights / weights.mean()).mean()
    metrics = read_lines(folder / "metrics.jsonl")[1]
    assert metrics["actor/grad_norm"] == pytest.approx(norm_after(loss, model), rel=1e-3)
