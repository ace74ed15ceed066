"""Rollout correction, GDPO, the token baselines, DPPO and DRO, against numbers that verl 0.9.1 has computed."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rlcore.algorithms.advantages import estimate_advantages
from rlcore.algorithms.correction import importance_divisor
from rlcore.algorithms.objective import ActorObjective
from rlcore.algorithms.policy_losses import POLICY_LOSSES
from rlcore.algorithms.rejection import without_rejected
from rlcore.algorithms.rollouts import Rollouts
from rlcore.batching.batch import Batch
from rlcore.errors import UserError
from rlcore.rewards.custom import CustomReward
from rlcore.rewards.failures import part_values
from rlcore.settings.overrides import force_overrides, override_values
from rlcore.settings.schema.algorithm import AlgorithmSettings
from rlcore.settings.schema.correction import CorrectionSettings
from rlcore.settings.schema.roles import ActorSettings
from rlcore.types import Episode, Grade, Response, Task
from tests.support.settings import settings_of

VERL = json.loads((Path(__file__).parents[1] / "fixtures/verl_corrections.json").read_text())
INPUTS = VERL["inputs"]
CORRECTION = "algorithm.rollout_correction"
REQUIRED = ["model.path=m", "data.train_files=f"]


def flat(rows):
    return torch.tensor([value for row in rows for value in row], dtype=torch.float64)


def assert_close(got, want):
    torch.testing.assert_close(got.double(), torch.as_tensor(want, dtype=torch.float64), atol=1e-6, rtol=0)


def name_of(case):
    return "-".join(map(str, case["settings"].values()))


MASK = flat(INPUTS["mask"]).bool()
BATCH = replace(Batch.from_rows([[1]] * len(INPUTS["mask"]), INPUTS["mask"], INPUTS["group"]), loss_mask=MASK)
BATCH = BATCH.with_columns(
    old_logprobs=flat(INPUTS["old_logprob"]),
    sampler_logprobs=flat(INPUTS["sampler_logprob"]),
    advantages=flat(INPUTS["advantage"]) * MASK,
)


@pytest.mark.parametrize("case", VERL["advantages"], ids=name_of)
def test_advantages_match_verl(case):
    squares = 1 - 2 * BATCH.columns["old_logprobs"].exp() + flat(INPUTS["sum_pi_squared"])
    parts = {name: flat([values]) for name, values in INPUTS["parts"].items()}
    rollouts = Rollouts(BATCH, flat([INPUTS["score"]]), parts=parts, squared_gradients=squares)
    assert_close(estimate_advantages(rollouts, AlgorithmSettings(**case["settings"])), flat(case["advantage"]))


def assert_loss_matches(case, objective):
    logprobs = flat(INPUTS["logprob"]).requires_grad_()
    loss, metrics = objective((logprobs, torch.zeros_like(logprobs)), objective.prepare(BATCH, 0).columns)
    loss.backward()
    assert_close(loss.detach(), case["loss"])
    assert_close(logprobs.grad, flat(case["gradient"]))
    assert {name: float(metrics[name].detach()) for name in case["metrics"]} == pytest.approx(case["metrics"], abs=1e-6)


@pytest.mark.parametrize("case", VERL["policy_losses"], ids=name_of)
def test_policy_losses_and_their_gradients_match_verl(case):
    actor = ActorSettings(**case["settings"])
    assert_loss_matches(case, ActorObjective(actor, POLICY_LOSSES[actor.policy_loss.loss_mode], 1))


@pytest.mark.parametrize("case", VERL["corrected_losses"], ids=name_of)
def test_icepop_and_bypass_mode_match_verl(case):
    settings = settings_of(*REQUIRED, *(f"{CORRECTION}.{key}={value}" for key, value in case["settings"].items()))
    objective = ActorObjective(
        settings=ActorSettings(),
        policy_loss=POLICY_LOSSES[settings.policy_loss_mode],
        response_limit=1,
        correction=settings.correction,
        importance_divisor=importance_divisor(BATCH, settings.correction),
    )
    assert_loss_matches(case, objective)


@pytest.mark.parametrize("case", VERL["rejections"], ids=name_of)
def test_rejection_masks_and_their_metrics_match_verl(case):
    remaining, metrics = without_rejected(BATCH, CorrectionSettings(**case["settings"]))
    assert torch.equal(remaining.loss_mask, flat(case["mask"]).bool()) and 0 < remaining.loss_mask.sum() < MASK.sum()
    assert metrics == pytest.approx(case["metrics"], abs=1e-6)


def test_gdpo_leaves_out_a_sample_that_lacks_a_part_and_never_pays_for_a_failure():
    grades = [Grade(0, {"a": 3, "b": -1}), Grade(0, {"a": 1, "b": 1}), Grade(0, {"b": 3}), Grade(0, error="it raised")]
    values = part_values([Episode(0, Task([1], "x", None, {}), [], "stop", grade=grade) for grade in grades])
    assert values["a"] == pytest.approx([3, 1, math.nan, 0], nan_ok=True) and values["b"] == [-1, 1, 3, -1]

    batch = Batch.from_rows([[1]] * 4, [[1]] * 4, [0] * 4)
    rollouts = Rollouts(batch, flat([[0] * 4]), parts={name: flat([part]) for name, part in values.items()})
    settings = AlgorithmSettings(adv_estimator="gdpo", gdpo_reward_keys=["a", "b"], norm_adv_by_std_in_grpo=False)
    total = flat([[5 / 3, -1 / 3, 0, -4 / 3]]) + flat([[-1.5, 0.5, 2.5, -1.5]])
    assert_close(estimate_advantages(rollouts, settings), total / total.std())
    with pytest.raises(UserError, match=r"has scor, .* Did you mean .?score"):
        estimate_advantages(rollouts, AlgorithmSettings(adv_estimator="gdpo", gdpo_reward_keys=["scor"]))


@pytest.mark.parametrize(("manager", "want"), [("gdpo", "qwen_run"), ("naive", None)])
def test_the_gdpo_manager_gives_a_reward_the_experiments_name(manager, want):
    settings = settings_of(*REQUIRED, f"reward.reward_manager.name={manager}", "trainer.experiment_name=qwen_run")
    name = settings.reward.reward_manager.experiment_name
    reward = CustomReward(lambda extra_info: 0, "reward", None, [], manager, experiment_name=name)
    _, keywords = reward.arguments.build([Response("a", "x", None)])
    assert keywords["extra_info"].get("experiment_name") == want


@pytest.mark.parametrize("text", ["0.5_2", "1_2", "0.5_2.0"])
def test_a_range_on_the_command_line_is_not_read_as_a_number(text):
    key = f"{CORRECTION}.rollout_is_threshold"
    assert override_values(force_overrides([f"{key}={text}"])) == {key: text}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{CORRECTION}.rollout_rs=token_k1", "needs one threshold"),
        (f"{CORRECTION}.rollout_rs=seq_max_k1 {CORRECTION}.rollout_rs_threshold=2", "seq_max_k2"),
        (f"{CORRECTION}.rollout_rs=token_k2 {CORRECTION}.rollout_rs_threshold=0.5_2.0", "single upper bound"),
        (f"{CORRECTION}.rollout_rs=token_k1 {CORRECTION}.rollout_rs_threshold=0.5", "reject everything"),
        (f"{CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold=2.0_0.5", "lower one first"),
        (f"{CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold=wide", "a range such as"),
        ("algorithm.adv_estimator=gdpo", "needs algorithm.gdpo_reward_keys"),
        (
            "algorithm.adv_estimator=gdpo algorithm.gdpo_reward_keys=[a,b] algorithm.gdpo_reward_weights=[1]",
            "one number",
        ),
        ("actor.policy_loss.loss_mode=dro", "dro_beta"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        settings_of(*REQUIRED, *overrides.split())
