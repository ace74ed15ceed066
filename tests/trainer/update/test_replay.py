"""Whole steps under top-p, top-k and a repetition penalty, against transformers' own logits processors."""

from collections import defaultdict
from statistics import fmean

import pytest
import torch

from rlcore.batching.batch import Batch
from rlcore.errors import RunStopped
from rlcore.types import SamplingParams
from tests.support.modeling import plain
from tests.support.modeling.models import make_model, open_plain, save_model
from tests.support.modeling.tool_models import save_tool_model
from tests.support.settings import sums
from tests.support.workers import ReusableWorker, read_lines, samples
from tests.trainer.agents.test_tool_loop import MULTIPLY
from tests.trainer.agents.test_training import first_moments

TOGETHER = {"top_p": 0.8, "top_k": 5, "repetition_penalty": 1.1}
PLAIN_LOSS = ["algorithm.norm_adv_by_std_in_grpo=false", "actor.grad_clip=1e6"]
BYPASS = "algorithm.rollout_correction.bypass_mode=true"  # the ratio is then the trainer's over the sampler's


def keys_of(options):
    return [f"rollout.{name}={value}" for name, value in options.items()]


def policy_loss(model, rows, options):
    """GRPO's loss on the distribution that `options` give. It checks the sampler's log-probs too."""
    scores = defaultdict(dict)
    for row in rows:
        scores[row["group"]][row["episode"]] = row["score"]
    terms = []
    for row in rows:
        ids, mask = row["response_ids"], torch.tensor(row["response_mask"], dtype=torch.bool)
        distribution = plain.sampled_distribution(model, row["prompt_ids"], ids, SamplingParams(1, **options))
        logprobs = distribution[range(len(ids)), ids][mask]
        torch.testing.assert_close(torch.tensor(row["logprobs"])[mask], logprobs, atol=1e-4, rtol=0)
        terms.append((fmean(scores[row["group"]].values()) - row["score"]) * logprobs)
    return torch.cat(terms).mean()


def assert_gradient_of(loss, model, group):
    loss.backward()
    got = {name: moment / 0.1 for name, moment in group.call(ReusableWorker.run, first_moments)[0].items()}
    want = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert max(gradient.abs().max() for gradient in want.values()) > 1e-3
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-3)


def assert_ratio_is_one(folder):
    (metrics,) = read_lines(folder / "metrics.jsonl")
    assert metrics["training/rollout_logprobs_diff_mean"] < 1e-5 and abs(metrics["actor/ppo_kl"]) < 1e-5
    assert metrics["actor/pg_clipfrac"] == 0
    return metrics


@pytest.mark.parametrize(
    ("options", "workers", "more"),
    [
        ({"top_p": 0.8}, 1, BYPASS),
        ({"top_k": 5}, 1, BYPASS),
        ({"repetition_penalty": 1.1}, 1, BYPASS),
        (TOGETHER, 1, "algorithm.rollout_correction={rollout_rs: token_k1, rollout_rs_threshold: 1.01}"),
        (TOGETHER | {"temperature": 0.7}, 2, BYPASS),
    ],
    ids=str,
)
def test_the_gradient_is_that_of_the_sampled_distribution(run, group_of, model_path, options, workers, more):
    folder = run(*keys_of(options), *PLAIN_LOSS, more, "actor.ppo_max_token_len_per_gpu=60", workers=workers)
    model = open_plain(model_path())
    assert_gradient_of(policy_loss(model, samples(folder), options), model, group_of(workers))
    metrics = assert_ratio_is_one(folder)
    if "top_k" in options:
        assert 1 < metrics["kept_set/mean_size"] <= 5 and metrics["kept_set/unrecorded_share"] == 0


@pytest.mark.parametrize(("template", "workers"), [("compact", 1), ("qwen3", 2)])
def test_with_several_turns_and_rows(run, group_of, tmp_path, template, workers):
    path = save_tool_model(tmp_path / "model", template)
    settings = [MULTIPLY, f"model.path={path}", "data.max_prompt_length=1200", "data.max_response_length=300"]
    settings += ["rollout.multi_turn.max_assistant_turns=3", "rollout.n=3", *PLAIN_LOSS, BYPASS]
    folder = run(*settings, *keys_of(TOGETHER), rows=sums(6, chat=True), workers=workers)
    model, rows = open_plain(path), samples(folder)
    assert max(row["num_turns"] for row in rows) > 2
    assert_gradient_of(policy_loss(model, rows, TOGETHER), model, group_of(workers))
    assert_ratio_is_one(folder)


def test_the_entropy_and_the_kl_stay_over_the_whole_vocabulary(run, group_of, model_path):
    """The reference is the starting model, so a KL between like distributions is 0."""
    terms = ["actor.entropy_coeff=0.3", "actor.use_kl_loss=true", "actor.kl_loss_coef=0.5", "actor.kl_loss_type=kl"]
    folder = run(*keys_of(TOGETHER), *PLAIN_LOSS, *terms, "algorithm.use_kl_in_reward=true", BYPASS)
    model, rows = open_plain(model_path()), samples(folder)
    whole = torch.cat([plain.log_distribution(model, row["prompt_ids"], row["response_ids"]) for row in rows])
    entropy = -(whole.exp() * whole).sum(1).mean()
    logprobs = whole[range(len(whole)), [token for row in rows for token in row["response_ids"]]]
    assert_gradient_of(policy_loss(model, rows, TOGETHER) - 0.3 * entropy + 0.5 * logprobs.mean(), model, group_of(1))
    metrics = assert_ratio_is_one(folder)
    assert metrics["actor/entropy"] == pytest.approx(entropy.item(), abs=1e-4)
    assert abs(metrics["actor/kl_loss"]) < 1e-5 and abs(metrics["actor/reward_kl_penalty"]) < 1e-5


def test_sets_too_large_to_record_use_the_whole_vocabulary_and_their_share_is_logged(run, group_of, tmp_path):
    path = save_model(tmp_path / "model", make_model("llama", vocab_size=2048))
    options = {"top_p": 0.9, "repetition_penalty": 1.1, "temperature": 0.68}  # the sets have about 1,024 ids
    folder = run(f"model.path={path}", *keys_of(options), *PLAIN_LOSS, BYPASS)
    model, rows = open_plain(path), samples(folder)
    sampling = SamplingParams(1, **options)
    sampled = [plain.sampled_distribution(model, row["prompt_ids"], row["response_ids"], sampling) for row in rows]
    share = torch.cat(sampled).isfinite().all(1).double().mean().item()
    assert 0.1 < share < 0.9
    assert assert_ratio_is_one(folder)["kept_set/unrecorded_share"] == pytest.approx(share)
    assert_gradient_of(policy_loss(model, rows, options), model, group_of(1))


def test_one_key_gives_verls_behaviour(run, group_of, model_path):
    folder = run(*keys_of(TOGETHER), *PLAIN_LOSS, "rollout.replay_sampling=false")
    model = open_plain(model_path())
    assert_gradient_of(policy_loss(model, samples(folder), {}), model, group_of(1))
    assert "kept_set/mean_size" not in assert_ratio_is_one(folder)


def test_under_lag_the_probe_checks_the_replay_too(run, monkeypatch):
    lagging = [*keys_of(TOGETHER), "pipeline.partial_rollouts=true", "trainer.total_training_steps=2"]
    for metrics in read_lines(run(*lagging) / "metrics.jsonl"):
        assert metrics["pipeline/probe_logprobs_diff_mean"] < 1e-5
    with_replay = Batch.with_replay
    monkeypatch.setattr(Batch, "with_replay", lambda batch, rows, _: with_replay(batch, rows, 3.0))
    with pytest.raises(RunStopped, match="log-probs differ"):
        run(*lagging, name="another penalty")


def test_drafts_change_no_sample_under_a_replay_and_their_share_is_logged(run):
    folders = [run(*keys_of(TOGETHER), f"rollout.speculative_drafts={flag}", name=str(flag)) for flag in (True, False)]
    drafted, undrafted = ([row["response_ids"] for row in samples(folder)] for folder in folders)
    assert drafted == undrafted
    assert 0 < assert_ratio_is_one(folders[0])["perf/accepted_draft_share"] < 1
    assert "perf/accepted_draft_share" not in assert_ratio_is_one(folders[1])
