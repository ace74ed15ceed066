"""No setting cancels another in silence: both act, or the plan names the one that does not, or they are refused."""

import pytest

from rlcore.errors import UserError
from rlcore.settings.schema.correction import CorrectionSettings
from tests.support.settings import launch_of, spell_out

CORRECTION = "algorithm.rollout_correction"
NORMALIZE = f"{CORRECTION}.rollout_is_batch_normalize=true"
PIPELINED = "actor_rollout_ref.hybrid_engine=false"
PARTIAL = "pipeline.partial_rollouts=true"


@pytest.mark.parametrize(
    ("overrides", "level", "cap", "normalizes"),
    [
        (f"actor.tis_imp_ratio_cap=2 {NORMALIZE}", "token", 2, True),
        (f"actor.tis_imp_ratio_cap=5 {CORRECTION}.rollout_is=token", "token", 5, False),
        (f"actor.tis_imp_ratio_cap=5 {CORRECTION}.rollout_is=sequence {NORMALIZE}", "sequence", 5, True),
        (f"actor.tis_imp_ratio_cap=5 {CORRECTION}.rollout_is_threshold=5", "token", 5, False),
        (PIPELINED, "token", 2, False),
        (PARTIAL, "token", 2, False),
        (f"{PIPELINED} pipeline.max_lag=-1", "token", 2, False),
        (f"{PIPELINED} pipeline.max_lag=0", None, 2, False),
        (f"{PIPELINED} {CORRECTION}.bypass_mode=false", "token", 2, False),
        (f"{PIPELINED} {CORRECTION}.rollout_is=sequence", "sequence", 2, False),
        (f"{PARTIAL} {CORRECTION}.rollout_is_threshold=3 {NORMALIZE}", "token", 3, True),
        (f"{PARTIAL} actor.tis_imp_ratio_cap=4 {NORMALIZE}", "token", 4, True),
    ],
)
def test_every_key_of_the_rollout_correction_acts(overrides, level, cap, normalizes):
    launch = launch_of(*overrides.split())
    want = CorrectionSettings(rollout_is=level, rollout_is_threshold=cap, rollout_is_batch_normalize=normalizes)
    assert launch.settings.correction.model_dump() == want.model_dump()
    assert not launch.no_effect


def test_two_different_caps_are_refused():
    with pytest.raises(UserError, match=r"tis_imp_ratio_cap=5 and .*rollout_is_threshold=3 both set"):
        launch_of("actor.tis_imp_ratio_cap=5", f"{CORRECTION}.rollout_is_threshold=3")


@pytest.mark.parametrize(
    ("context", "setting", "overruling"),
    [
        ("", f"{CORRECTION}.rollout_is=token", f"{CORRECTION}.bypass_mode=true"),
        ("", "actor.tis_imp_ratio_cap=3", "actor.use_rollout_log_probs=true"),
        (PARTIAL, NORMALIZE, f"{CORRECTION}.bypass_mode=true"),
        (PARTIAL, f"{CORRECTION}.rollout_is_threshold=3", "pipeline.max_lag=0"),
        (PARTIAL, f"{CORRECTION}.rollout_is_threshold=2", "actor.tis_imp_ratio_cap=5"),
        ("", "trainer.max_actor_ckpt_to_keep=5", "trainer.remove_previous_ckpt_in_save=true"),
        ("", "trainer.total_epochs=3", "trainer.total_training_steps=10"),
        ("actor.clip_ratio_low=0.1", "actor.clip_ratio=0.3", "actor.clip_ratio_high=0.4"),
        ("actor.use_kl_loss=true", "actor.kl_loss_type=mse", "actor.use_kl_loss=false"),
        ("actor.loss_agg_mode=seq-mean-token-sum-norm", "actor.loss_scale_factor=9", "actor.loss_agg_mode=token-sum"),
        (
            "critic.model.path=m critic.loss_agg_mode=seq-mean-token-sum-norm",
            "actor.loss_scale_factor=9",
            "critic.loss_scale_factor=5",
        ),
        ("", "actor.optim.lr_warmup_steps_ratio=0.1", "actor.optim.lr_warmup_steps=5"),
        ("critic.model.path=m", "critic.optim.lr_warmup_steps_ratio=0.1", "critic.optim.lr_warmup_steps=5"),
        ("actor.optim.warmup_style=cosine", "actor.optim.min_lr_ratio=0.1", "actor.optim.warmup_style=constant"),
        ("rollout.val_kwargs.temperature=1", "rollout.val_kwargs.do_sample=true", "rollout.val_kwargs.temperature=0"),
        ("rollout.name=vllm", "rollout.max_num_seqs=8", "rollout.engine_kwargs.vllm.max_num_seqs=4"),
        ("rollout.name=sglang", "rollout.max_num_seqs=8", "rollout.engine_kwargs.sglang.max_running_requests=4"),
        ("", "data.seed=3", "data.shuffle=false"),
        ("", "data.truncation=left", "data.filter_overlong_prompts=true"),
        (
            "custom_reward_function.path=reward.py reward.reward_manager.name=batch",
            "reward.reward_kwargs.scale=1",
            "custom_reward_function.reward_kwargs.scale=2",
        ),
    ],
)
def test_a_setting_that_another_overrules_is_reported(context, setting, overruling):
    (key,) = spell_out([setting.partition("=")[0]])
    assert not launch_of(*context.split(), setting).no_effect
    assert list(launch_of(*context.split(), setting, overruling).no_effect) == [key]
