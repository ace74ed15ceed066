"""Which settings act in a run with a teacher, and what its plan says."""

import pytest

from tests.support.settings import launch_of, spell_out
from trainer.plan.describe import describe_plan, plan_warnings

TEACHER, LOSS = "distillation.teacher_models.teacher_model", "distillation.distillation_loss"
TAUGHT = ["distillation.enabled=true", f"{TEACHER}.model_path=teacher", "model.path=student"]
ALONE = f"{LOSS}.use_task_rewards=false"
GRADIENT = f"{LOSS}.use_policy_gradient=true"


@pytest.mark.parametrize(
    ("setting", "acts_with", "idle_with"),
    [
        (f"{LOSS}.distillation_loss_coef=2", "", ALONE),
        (f"{LOSS}.clip_ratio_high=0.3", GRADIENT, ""),
        (f"{LOSS}.log_prob_min_clamp=-9", f"{LOSS}.loss_mode=forward_kl_topk", ""),
        (f"{LOSS}.topk=8", f"{LOSS}.loss_mode=forward_kl_topk", ""),
        (f"{LOSS}.topk=8", "data.val_files=test.parquet", ""),
        (f"{LOSS}.loss_mode=k2", "", "distillation.enabled=false"),
        ("actor.entropy_coeff=0.1", "", ALONE),
        ("algorithm.lam=0.9", "critic.model.path=critic", f"{ALONE} algorithm.adv_estimator=gae"),
        (
            "algorithm.kl_ctrl.kl_coef=0.1",
            "algorithm.use_kl_in_reward=true",
            f"{ALONE} algorithm.use_kl_in_reward=true",
        ),
        ("algorithm.rollout_correction.rollout_is=token", f"{ALONE} {GRADIENT}", ALONE),
        (
            "actor.loss_agg_mode=token-sum",
            "actor.policy_loss.loss_mode=sapo",
            "actor.policy_loss.loss_mode=sapo distillation.enabled=false",
        ),
    ],
)
def test_a_setting_acts_or_is_reported(setting, acts_with, idle_with):
    (key,) = spell_out([setting.partition("=")[0]])
    assert key not in launch_of(*TAUGHT, setting, *acts_with.split()).no_effect
    assert key in launch_of(*TAUGHT, setting, *idle_with.split()).no_effect


def test_verls_keys_for_a_teachers_engine_are_accepted_and_reported():
    keys = {
        "distillation.nnodes": 2,
        "distillation.n_gpus_per_node": 4,
        f"{TEACHER}.num_replicas": 2,
        f"{TEACHER}.inference.name": "sglang",
        f"{TEACHER}.inference.tensor_model_parallel_size": 4,
    }
    launch = launch_of(*TAUGHT, *(f"{key}={value}" for key, value in keys.items()))
    assert set(launch.no_effect) == set(keys)


@pytest.mark.parametrize("alone", [False, True])
def test_the_plan_describes_the_policy_loss_only_if_there_is_one(alone):
    given = ["algorithm.adv_estimator=remax", "algorithm.reward_discount=0.99", "actor.policy_loss.loss_mode=gspo"]
    given += ["actor.use_kl_loss=true", "algorithm.use_kl_in_reward=true", f"{LOSS}.use_task_rewards={not alone}"]
    launch = launch_of(*TAUGHT, *given)
    codes = {warning.code for warning in plan_warnings(launch)}
    assert codes == (set() if alone else {"double_kl_penalty", "wide_gspo_clip_range"})
    plan = " ".join(describe_plan(launch).split())
    assert ("a greedy answer" in plan, "are discounted" in plan) == (not alone, not alone)
    assert "distillation by k3" in plan
