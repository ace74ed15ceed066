import json
import math
from pathlib import Path

import pytest
import torch

from rlcore.algorithms.advantages import grpo
from rlcore.algorithms.aggregation import loss_weights
from rlcore.algorithms.kl import kl_estimate
from rlcore.algorithms.lr_schedule import learning_rate
from rlcore.algorithms.objective import Scores, actor_objective
from rlcore.algorithms.policy_losses import PolicyInputs, vanilla
from rlcore.batch import Batch
from rlcore.settings.schema import ActorSettings, AlgorithmSettings, OptimSettings

# Inputs, with what verl 0.9.1 computes from them.
VERL = json.loads((Path(__file__).parents[1] / "fixtures/verl_reference.json").read_text())
INPUTS = VERL["inputs"]


def flat(rows):
    return torch.tensor([value for row in rows for value in row], dtype=torch.float64)


def batch_of(lengths, groups=None):
    return Batch.from_rows([[1]] * len(lengths), [[1] * n for n in lengths], groups or [0] * len(lengths))


def assert_close(got, want):
    torch.testing.assert_close(got.double(), torch.as_tensor(want, dtype=torch.float64), atol=1e-6, rtol=0)


VERL_BATCH = batch_of([len(row) for row in INPUTS["logprob"]], INPUTS["group"])


@pytest.mark.parametrize("case", [case for case in VERL["advantages"] if case["adv_estimator"] == "grpo"])
def test_grpo_matches_verl(case):
    settings = AlgorithmSettings(norm_adv_by_std_in_grpo=case["norm_adv_by_std_in_grpo"])
    assert_close(grpo(VERL_BATCH, flat([INPUTS["score"]]), settings), flat(case["advantage"]))


@pytest.mark.parametrize(
    "case", [case for case in VERL["policy_losses"] if case["loss_mode"] == "vanilla" and not case["uses_is_weight"]]
)
def test_the_clipped_loss_and_its_gradient_match_verl(case):
    given = VERL["policy_loss_settings"]
    settings = ActorSettings(**{key: value for key, value in given.items() if key.startswith("clip_ratio")})
    logprobs = flat(INPUTS["logprob"]).requires_grad_()
    outputs = vanilla(PolicyInputs(logprobs, flat(INPUTS["old_logprob"]), flat(INPUTS["advantage"])), settings)
    loss = (outputs.loss * loss_weights(VERL_BATCH, case["loss_agg_mode"], given["loss_scale_factor"])).sum()
    loss.backward()
    assert outputs.metrics["pg_clipfrac"].any()
    assert_close(loss.detach(), case["loss"])
    assert_close(logprobs.grad, flat(case["gradient"]))


@pytest.mark.parametrize("case", VERL["kl"], ids=lambda case: case["type"])
def test_kl_estimates_match_verl(case):
    logprobs = flat(INPUTS["logprob"]).requires_grad_()
    value = kl_estimate(logprobs, flat(INPUTS["ref_logprob"]), case["type"])
    value.sum().backward()
    assert_close(value.detach(), flat(case["value"]))
    assert_close(logprobs.grad, flat(case["gradient_of_sum"]))


def test_the_dual_clip_bounds_only_a_negative_advantage():
    inputs = PolicyInputs(torch.full((2,), math.log(10)), torch.zeros(2), torch.tensor([-1.0, 1.0]))
    assert_close(vanilla(inputs, ActorSettings()).loss, [3.0, -1.2])


def test_degenerate_groups():
    def advantages(rewards):
        return grpo(batch_of([1] * len(rewards)), torch.tensor(rewards, dtype=torch.float64), AlgorithmSettings())

    assert advantages([0.7] * 7).tolist() == [0.0] * 7
    assert advantages([1, 0, 0, 0]).tolist() == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert advantages([0.7]).tolist() == pytest.approx([0.7], abs=1e-5)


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
def test_a_huge_log_ratio_leaves_the_gradient_finite(log_ratio, form):
    logprobs = torch.full((3,), min(log_ratio, 0.0), requires_grad=True)
    others = dict.fromkeys(["old_logprobs", "ref_logprobs", "sampler_logprobs"], logprobs.detach() - log_ratio)
    columns = others | dict.fromkeys(["loss_weights", "mean_weights"], torch.ones(3))
    settings = ActorSettings(use_kl_loss=True, kl_loss_type=form)
    loss, _ = actor_objective(Scores(logprobs, torch.ones(3)), columns | {"advantages": torch.arange(3) - 1}, settings)
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all()


@pytest.mark.parametrize("kind", ["constant", "cosine"])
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
