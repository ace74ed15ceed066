import json
import math
import random
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
import torch

from rlcore.algorithms.advantages import ESTIMATORS, estimate_advantages, lambda_returns
from rlcore.algorithms.aggregation import loss_weights
from rlcore.algorithms.correction import importance_divisor
from rlcore.algorithms.kl import kl_estimate
from rlcore.algorithms.kl_control import KLPenalty, kl_loss_coefficient
from rlcore.algorithms.lr_schedule import learning_rate
from rlcore.algorithms.objective import ActorObjective, CriticObjective, with_effective_sample_sizes
from rlcore.algorithms.policy_losses import POLICY_LOSSES
from rlcore.algorithms.rollouts import Rollouts
from rlcore.algorithms.selection import resample
from rlcore.batching.batch import Batch
from rlcore.batching.partition import split_by_budget, split_evenly
from rlcore.rewards.built_in.graders import GRADERS
from rlcore.settings import names
from rlcore.settings.schema.algorithm import AlgorithmSettings, ResamplingSettings
from rlcore.settings.schema.correction import CorrectionSettings
from rlcore.settings.schema.kinds import AggregationMode
from rlcore.settings.schema.roles import ActorSettings, CriticSettings, OptimSettings

# Inputs, with what verl 0.9.1 computes from them.
VERL = json.loads((Path(__file__).parents[1] / "fixtures/verl_reference.json").read_text())
INPUTS = VERL["inputs"]
# Those of test_corrections.py, whose inputs have masked gaps.
WITH_GAPS = json.loads((Path(__file__).parents[1] / "fixtures/verl_corrections.json").read_text())


def flat(rows):
    return torch.tensor([value for row in rows for value in row], dtype=torch.float64)


def batch_of(lengths, groups=None):
    return Batch.from_rows([[1]] * len(lengths), [[1] * n for n in lengths], groups or [0] * len(lengths))


def assert_close(got, want):
    torch.testing.assert_close(got.double(), torch.as_tensor(want, dtype=torch.float64), atol=1e-6, rtol=0)


VERL_BATCH = batch_of([len(row) for row in INPUTS["logprob"]], INPUTS["group"])


def objective_of(mode="vanilla", limit=7, options=(), **settings):
    actor = ActorSettings(policy_loss={"loss_mode": mode, "dro_beta": 0.1, **dict(options)}, **settings)
    return ActorObjective(actor, POLICY_LOSSES[mode], limit, kl_loss_coefficient(actor, 1, 1))


def test_the_names_that_a_dry_run_knows_are_those_that_exist():
    assert (set(names.POLICY_LOSSES), set(names.REWARDS)) == (set(POLICY_LOSSES), set(GRADERS))
    compared = {case["adv_estimator"] for case in VERL["advantages"]}
    compared |= {case["settings"]["adv_estimator"] for case in WITH_GAPS["advantages"]}
    assert set(names.ESTIMATORS) == set(ESTIMATORS) == compared


@pytest.mark.parametrize("case", VERL["advantages"], ids=lambda case: case["adv_estimator"])
def test_advantages_match_verl(case):
    settings = AlgorithmSettings(**{key: value for key, value in case.items() if not isinstance(value, list)})
    scores, greedy = flat([INPUTS["score"]]), flat([INPUTS["greedy_score"]])
    rollouts = Rollouts(VERL_BATCH, scores, None, greedy, flat(INPUTS["old_value"]))
    assert_close(estimate_advantages(rollouts, settings), flat(case["advantage"]))
    if "returns" in case:
        assert_close(lambda_returns(rollouts, settings), flat(case["returns"]))


@pytest.mark.parametrize("case", VERL["policy_losses"], ids=lambda case: f"{case['loss_mode']}-{case['loss_agg_mode']}")
def test_policy_losses_and_their_gradients_match_verl(case):
    given = dict(VERL["policy_loss_settings"])
    options = {key: given.pop(key) for key in ("kl_cov_ratio", "ppo_kl_coef")}
    objective = objective_of(case["loss_mode"], 1, options, loss_agg_mode=case["loss_agg_mode"], **given)
    logprobs, old = flat(INPUTS["logprob"]).requires_grad_(), flat(INPUTS["old_logprob"])
    # verl picks kl_cov's tokens by the new log-probs, so those go in where the old ones would.
    batch = VERL_BATCH.with_columns(advantages=flat(INPUTS["advantage"]), sampler_logprobs=logprobs.detach())
    if case["uses_is_weight"]:
        objective = replace(objective, correction=CorrectionSettings(rollout_is="token", rollout_is_threshold=100))
    columns = objective.prepare(batch, 0).columns
    columns |= {"old_logprobs": old, "sampler_logprobs": old - flat(INPUTS["is_weight"]).log()}
    loss, _ = objective((logprobs, old * 0), columns)
    loss.backward()
    assert_close(loss.detach(), case["loss"])
    assert_close(logprobs.grad, flat(case["gradient"]))


def test_the_value_loss_matches_verl():
    returns = flat(next(case["returns"] for case in VERL["advantages"] if "returns" in case))
    objective = CriticObjective(CriticSettings(cliprange_value=VERL["value_loss"]["cliprange_value"]), 7)
    batch = objective.prepare(VERL_BATCH.with_columns(returns=returns, values=flat(INPUTS["old_value"])), 0)
    loss, metrics = objective((flat(INPUTS["value"]),), batch.columns)
    assert_close(loss, VERL["value_loss"]["loss"])
    assert 0 < metrics["critic/vf_clipfrac"] < 1


def random_batch(rng):
    """Some rows are masked, and some have no advantage."""
    torch.manual_seed(rng.getrandbits(32))
    rows = rng.randint(3, 12)
    batch = batch_of([rng.randint(1, 9) for _ in range(rows)], sorted(rng.choices(range(3), k=rows)))
    batch = replace(batch, loss_mask=batch.per_token(torch.rand(rows) > 0.2))
    old, *near = (-2 + 0.3 * torch.randn(5, len(batch.loss_mask))).unbind()
    advantages = batch.per_token(torch.randn(rows) * (torch.rand(rows) > 0.3)) * batch.loss_mask
    others = dict(zip(["sampler_logprobs", "ref_logprobs", "values", "returns"], near, strict=True))
    return batch.with_columns(old_logprobs=old, advantages=advantages, **others)


def gradient_in_parts(objective, batch, parts):
    """With respect to each token's outputs, and the summed metrics."""
    count = 2 if isinstance(objective, ActorObjective) else 1
    outputs = torch.randn(count, len(batch.loss_mask), generator=torch.Generator().manual_seed(0))
    outputs, metrics = (0.3 * outputs - 2).requires_grad_(), {}
    numbered = batch.with_columns(place=torch.arange(len(batch.loss_mask)))
    for columns in (numbered.select(rows).columns for rows in parts):
        loss, shares = objective(tuple(outputs[:, columns["place"]]), columns)
        loss.backward()
        metrics = {name: metrics.get(name, 0) + float(share.detach()) for name, share in shares.items()}
    return outputs.grad, metrics


@pytest.mark.parametrize("aggregation", get_args(AggregationMode))
@pytest.mark.parametrize("mode", [*POLICY_LOSSES, "value"])
def test_one_gradient_for_any_split_into_ranks_and_micro_batches(mode, aggregation):
    rng, picks = random.Random(mode + aggregation), {"clip_cov_ratio": 0.2, "clip_cov_lb": 0, "kl_cov_ratio": 0.2}
    for trial in range(8):
        extras = {"entropy_coeff": 0.1, "use_kl_loss": True} if trial % 2 else {}
        objective = CriticObjective(CriticSettings(loss_agg_mode=aggregation, cliprange_value=0.1), 9)
        if mode != "value":
            objective = objective_of(mode, 9, picks, loss_agg_mode=aggregation, **extras)
            correction = CorrectionSettings(rollout_is="token" if trial < 4 else "sequence", rollout_is_threshold=1.5)
            if trial % 4 == 3:
                rejection = {"rollout_rs": ["token_k1", "seq_mean_k3"], "rollout_rs_threshold": [2.0, 0.1]}
                correction = correction.model_copy(update={"bypass_mode": True, **rejection})
            objective = replace(objective, correction=correction)
        batch = objective.prepare(random_batch(rng), trial)
        want, metrics = gradient_in_parts(objective, batch, [range(len(batch))])

        ranks = split_evenly(batch, rng.randint(1, 5))
        parts = [
            rank[p.start : p.stop] for rank in ranks for p in split_by_budget(batch.select(rank), rng.randint(1, 20))
        ]
        got, summed = gradient_in_parts(objective, batch, [*parts, range(0)])
        torch.testing.assert_close(got, want)
        assert summed == pytest.approx(metrics, abs=1e-4) and not want[:, ~batch.loss_mask].any()
        live = (batch.per_episode_sum(batch.columns["live"].long()) > 0).nonzero()[:, 0].tolist()
        torch.testing.assert_close(gradient_in_parts(objective, batch, [live])[0], want)


def test_clip_cov_takes_the_loss_from_a_seeded_few_of_the_tokens_within_its_bounds():
    advantages, old = flat(INPUTS["advantage"]), flat(INPUTS["old_logprob"])
    covariances = (advantages - advantages.mean()) * (old - old.mean())
    objective = objective_of("clip_cov", options={"clip_cov_ratio": 0.1, "clip_cov_lb": 0.1, "clip_cov_ub": 1})
    batch = VERL_BATCH.with_columns(advantages=advantages, old_logprobs=old, sampler_logprobs=old)
    first, again, other = (objective.prepare(batch, seed).columns for seed in (0, 0, 1))
    picked = first["picked"]
    assert picked.sum() == len(old) // 10 and ((covariances[picked] > 0.1) & (covariances[picked] < 1)).all()
    assert torch.equal(picked, again["picked"]) and not torch.equal(picked, other["picked"])
    logprobs = old.clone().requires_grad_()
    objective((logprobs, old), first)[0].backward()
    assert_close(logprobs.grad, -advantages * ~picked / len(old))
    assert objective_of("clip_cov", options={"clip_cov_lb": 0.1}).prepare(batch, 0).columns["picked"].sum() == 1


@pytest.mark.parametrize("name", list(ESTIMATORS))
def test_a_masked_response_gets_no_advantage_and_is_left_out_of_whitening(name):
    batch = batch_of([2, 3, 1, 2])
    batch.loss_mask[2:5] = False
    rollouts = Rollouts(batch, flat([[1, 0, 0.5, 0.2]]), None, flat([[0.3] * 4]), torch.arange(8.0).double() / 8)
    rollouts = replace(rollouts, parts={"score": rollouts.scores}, squared_gradients=flat([[0.5] * 8]))
    settings = AlgorithmSettings(adv_estimator=name, gdpo_reward_keys=["score"])
    advantages = estimate_advantages(rollouts, settings)
    assert not advantages[2:5].any() and advantages[0] != 0
    if name in ("gae", "gdpo") or name.startswith("reinforce"):
        trained = advantages[batch.loss_mask]
        assert_close(torch.stack([trained.mean(), trained.var()]), [0, 1])
    batch.loss_mask[:] = False
    assert not estimate_advantages(replace(rollouts), settings).any()


def test_negative_advantages_can_be_zeroed():
    settings = AlgorithmSettings(zero_negative_advantages=True, norm_adv_by_std_in_grpo=False)
    assert estimate_advantages(Rollouts(batch_of([1, 2]), flat([[1, 0]])), settings).tolist() == [0.5, 0, 0]


def test_kl_in_the_reward_and_its_controllers():
    batch, logprobs = batch_of([1, 3]).with_columns(ref_logprobs=torch.zeros(4)), torch.tensor([0.4, 0.1, 0.2, 0.3])

    def coefficients(**control):
        penalty = KLPenalty(AlgorithmSettings(kl_ctrl={"kl_coef": 0.5, "horizon": 10, **control}), 3)
        return [penalty(batch, logprobs, step)[1]["actor/reward_kl_penalty_coeff"] for step in (1, 2, 3)]

    penalties, metrics = KLPenalty(AlgorithmSettings(kl_ctrl={"kl_coef": 0.5}), 3)(batch, logprobs, 1)
    rollouts = Rollouts(batch, flat([[1, 2]]), penalties)
    assert metrics["actor/reward_kl_penalty"] == pytest.approx(0.3)
    assert_close(rollouts.token_rewards, [0.8, -0.05, -0.1, 1.85])
    assert_close(rollouts.rewards, [0.8, 1.7])
    assert coefficients() == [0.5] * 3
    assert coefficients(type="linear", final_kl_coef=0.1) == pytest.approx([0.5, 0.3, 0.1])
    assert coefficients(type="adaptive", target_kl=0.01) == pytest.approx([0.5, 0.5 * 1.04, 0.5 * 1.04**2])
    assert coefficients(type="adaptive", target_kl=1 / 3)[1] == pytest.approx(0.5 * 0.98)
    actor = ActorSettings(use_kl_loss=True, kl_loss_coef=0, kl_loss_final_coef=0.2)
    assert actor.has_kl_loss and [kl_loss_coefficient(actor, step, 3) for step in (1, 2, 3)] == [0, 0.1, 0.2]


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"rollout_is": "token"}, [2, 0.5, 1.5, 1]),
        ({"rollout_is": "sequence"}, [2, 0.75, 0.75, 0.75]),
        ({"rollout_is": "token", "rollout_is_threshold": 5, "rollout_is_batch_normalize": True}, [2, 1 / 3, 1, 2 / 3]),
        ({"rollout_is": "sequence", "rollout_is_batch_normalize": True}, [16 / 11, 6 / 11, 6 / 11, 6 / 11]),
    ],
)
def test_importance_weights(settings, want):
    sampled = torch.full((4,), -3.0)
    old = sampled + torch.tensor([3, 0.5, 1.5, 1]).log()
    batch = batch_of([1, 3]).with_columns(old_logprobs=old, sampler_logprobs=sampled, advantages=-torch.ones(4))
    correction = CorrectionSettings(**settings)
    divisor = importance_divisor(batch, correction)
    objective = replace(objective_of(loss_agg_mode="token-sum"), correction=correction, importance_divisor=divisor)
    logprobs = old.clone().requires_grad_()
    loss, _ = objective((logprobs, torch.zeros(4)), objective.prepare(batch, 0).columns)
    loss.backward()
    assert_close(logprobs.grad, want)


@pytest.mark.parametrize(
    ("level", "weights", "capped_share"), [("token", [2, 0.5, 1.5, 1], 1 / 4), ("sequence", [2, 0.75], 1 / 2)]
)
def test_the_metrics_of_importance_weights_leave_out_masked_responses(level, weights, capped_share):
    logprobs = torch.tensor([3, 0.5, 1.5, 1, 9, 9]).log() - 3
    batch = batch_of([1, 3, 2]).with_columns(sampler_logprobs=torch.full((6,), -3.0), advantages=torch.ones(6))
    batch.loss_mask[4:] = False
    objective = replace(objective_of(), correction=CorrectionSettings(rollout_is=level))
    _, shares = objective((logprobs, torch.zeros(6)), objective.prepare(batch, 0).columns)
    metrics = with_effective_sample_sizes({name: float(share) for name, share in shares.items()})
    want = {
        "rollout_corr/rollout_is_mean": sum(weights) / len(weights),
        "rollout_corr/rollout_is_ratio_fraction_high": capped_share,
        "rollout_corr/rollout_is_eff_sample_size": sum(weights) ** 2 / sum(w**2 for w in weights) / len(weights),
    }
    assert {name: value for name, value in metrics.items() if "rollout_corr" in name} == pytest.approx(want)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("mode", list(POLICY_LOSSES))
def test_a_single_update_has_the_same_weighted_gradient_with_no_pass_for_old_logprobs(mode, level):
    batch = random_batch(random.Random("vanilla"))
    objective = replace(objective_of(mode), correction=CorrectionSettings(rollout_is=level))
    with_old = objective.prepare(batch, 0).columns
    without_old = {name: column for name, column in with_old.items() if name != "old_logprobs"}
    gradients = []
    for columns in (with_old, without_old):
        logprobs = batch.columns["old_logprobs"].clone().requires_grad_()
        objective((logprobs, torch.zeros_like(logprobs)), columns)[0].backward()
        gradients.append(logprobs.grad)
    assert gradients[0].any()
    assert_close(*gradients)


@pytest.mark.parametrize(
    ("method", "want"),
    [("pow", [0, 1 / 5, 4 / 5]), ("max_min", [0, 1 / 2, 1 / 2]), ("max_random", [1 / 6, 2 / 3, 1 / 6])],
)
def test_pf_ppo_draws_by_weight(method, want):
    rows = torch.tensor(resample(flat([[0, 1, -2] * 2000]), ResamplingSettings(reweight_method=method), 0))
    assert len(rows) == 6000 and ((rows % 3).bincount(minlength=3) / 6000).tolist() == pytest.approx(want, abs=0.02)


@pytest.mark.parametrize("case", VERL["kl"], ids=lambda case: case["type"])
def test_kl_estimates_match_verl(case):
    logprobs = flat(INPUTS["logprob"]).requires_grad_()
    value = kl_estimate(logprobs, flat(INPUTS["ref_logprob"]), case["type"])
    value.sum().backward()
    assert_close(value.detach(), flat(case["value"]))
    assert_close(logprobs.grad, flat(case["gradient_of_sum"]))


@pytest.mark.parametrize(("ceiling", "want"), [(3, 3 - 1.2), (1e9, 10 - 1.2)])
def test_the_dual_clip_bounds_only_a_negative_advantage(ceiling, want):
    bypass = CorrectionSettings(bypass_mode=True)
    objective = replace(objective_of(loss_agg_mode="token-sum", clip_ratio_c=ceiling), correction=bypass)
    batch = batch_of([1, 1]).with_columns(advantages=flat([[-1, 1]]), sampler_logprobs=flat([[-math.log(10)] * 2]))
    assert_close(objective((flat([[0, 0]]),) * 2, objective.prepare(batch, 0).columns)[0], want)


def advantages_of(rewards, name="grpo"):
    scores = flat([rewards])
    squares = torch.linspace(0, 1, len(rewards)).double()
    rollouts = Rollouts(batch_of([1] * len(rewards)), scores, parts={"score": scores}, squared_gradients=squares)
    return estimate_advantages(rollouts, AlgorithmSettings(adv_estimator=name, gdpo_reward_keys=["score"]))


def test_degenerate_groups():
    for name in [*names.GROUP_ESTIMATORS, "reinforce_plus_plus"]:
        assert advantages_of([0.7] * 7, name).tolist() == [0.0] * 7
    assert advantages_of([1, 0, 0, 0]).tolist() == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    for name in ("grpo", "rloo", "opo", "gpg"):
        assert advantages_of([0.7], name).tolist() == pytest.approx([0.7], abs=1e-5)


@pytest.mark.parametrize(
    ("mode", "want"),
    [("token-mean", 1), ("token-sum", 4), ("seq-mean-token-mean", 2), ("seq-mean-token-sum-norm", 0.25)],
)
def test_one_token_of_loss_4_and_three_of_loss_0(mode, want):
    assert (loss_weights(batch_of([1, 3]), mode, 8) * torch.tensor([4, 0, 0, 0])).sum() == want


@pytest.mark.parametrize("mode", ["token-mean", "seq-mean-token-mean"])
def test_a_fully_masked_batch_has_no_weight(mode):
    batch = batch_of([1, 3])
    batch.loss_mask[:] = False
    assert loss_weights(batch, mode, 8).tolist() == [0] * 4


@pytest.mark.parametrize("log_ratio", [150.0, -150.0])
@pytest.mark.parametrize("form", ["low_var_kl", "k3+"])
@pytest.mark.parametrize("mode", list(POLICY_LOSSES))
def test_a_huge_log_ratio_leaves_the_gradient_finite(log_ratio, form, mode):
    logprobs = torch.full((3,), min(log_ratio, 0.0), requires_grad=True)
    others = dict.fromkeys(["old_logprobs", "ref_logprobs", "sampler_logprobs"], logprobs.detach() - log_ratio)
    objective = objective_of(mode, use_kl_loss=True, kl_loss_type=form)
    batch = objective.prepare(batch_of([1] * 3).with_columns(advantages=torch.arange(3.0) - 1, **others), 0)
    loss, _ = objective((logprobs, torch.ones(3)), batch.columns)
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all()


@pytest.mark.parametrize("kind", ["constant", "linear", "cosine"])
def test_schedules_match_those_of_transformers(kind):
    from transformers import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    schedule = get_scheduler({"constant": "constant_with_warmup"}.get(kind, kind), optimizer, 3, 12)
    for step in range(1, 13):
        for warmup in ({"lr_warmup_steps": 3}, {"lr_warmup_steps_ratio": 0.25}):
            got = learning_rate(OptimSettings(lr=0.1, lr_scheduler_type=kind, **warmup), step, 12)
            assert got == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


def test_the_cosine_falls_to_its_floor():
    optim = OptimSettings(lr=1, lr_scheduler_type="cosine", min_lr_ratio=0.2)
    assert [learning_rate(optim, step, 100) for step in (1, 51, 101)] == pytest.approx([1, 0.6, 0.2])
