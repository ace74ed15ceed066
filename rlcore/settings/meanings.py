"""Warnings for keys that meant something else in some version of verl."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rlcore.coded_warning import CodedWarning
from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import ACTOR

# Keys that verl dropped by 0.4, when its defaults changed.
_EARLY_KEYS = (f"{ACTOR}.fsdp_config.grad_offload", "trainer.remove_previous_ckpt_in_save")


def changed_meanings(settings: Settings, inert: Mapping[str, Any], stated: Collection[str]) -> Iterator[CodedWarning]:
    """Yields the warnings. `inert` has the keys with no effect, and `stated` has the settings that the launch sets."""
    actor = settings.actor_rollout_ref.actor
    validation = settings.actor_rollout_ref.rollout.val_kwargs
    algorithm = settings.algorithm
    reward = settings.reward
    beta = algorithm.kl_ctrl.kl_coef
    if "algorithm.kl_ctrl.kl_coef" in stated and beta and not (actor.use_kl_loss or algorithm.use_kl_in_reward):
        yield CodedWarning(
            "unused_kl_coef",
            f"algorithm.kl_ctrl.kl_coef is {beta}, but no KL penalty is turned on. Up to verl 0.3, that key alone "
            "added a KL penalty to the reward. To get that, set algorithm.use_kl_in_reward=true.",
        )
    early = [key for key in _EARLY_KEYS if key in inert or key in stated]
    if "algorithm.kl_ctrl.kl_coef" in stated and "algorithm.use_kl_in_reward" not in stated:
        early.append("algorithm.kl_ctrl.kl_coef without use_kl_in_reward")
    if early and not actor.entropy_coeff and f"{ACTOR}.entropy_coeff" not in stated:
        yield CodedWarning(
            "old_verl_defaults",
            f"this launch sets {early[0]}, so it may have been written for verl 0.3 or earlier. Those versions had "
            f"no dual clip, and {ACTOR}.entropy_coeff was 0.001 by default. Here it is 0. "
            "Set it to the value that you want.",
        )
    if actor.clip_ratio != 0.2 and None in (actor.clip_ratio_low, actor.clip_ratio_high):
        yield CodedWarning(
            "ambiguous_clip_ratio",
            f"{ACTOR}.clip_ratio={actor.clip_ratio:g} is used here for clip_ratio_low or clip_ratio_high if that is "
            "unset. verl 0.4 and later use 0.2 instead. Set both of them to the values that you want.",
        )
    if (
        reward.overlong_buffer.enable
        and reward.reward_manager.name != "dapo"
        and "reward.reward_manager.name" in stated
    ):
        yield CodedWarning(
            "overlong_penalty_without_dapo",
            f"the overlong penalty is applied here with the {reward.reward_manager.name} reward manager, but verl "
            "applies it only with dapo. To match verl, set reward.overlong_buffer.enable=false.",
        )
    if reward.reward_model.enable and settings.custom_reward_function.path and not reward.weights:
        yield CodedWarning(
            "reward_function_only_logged",
            "training uses the reward model's score, and the score of custom_reward_function is only logged. "
            "verl 0.9 trains on the function's score. To train on a weighted sum of the two, "
            "set reward.weights.reward_model and reward.weights.accuracy.",
        )
    gen_batch_size = settings.data.gen_batch_size
    if gen_batch_size not in (None, settings.data.train_batch_size) and not algorithm.filter_groups.enable:
        yield CodedWarning(
            "unused_gen_batch_size",
            f"each step uses data.train_batch_size={settings.data.train_batch_size} prompts, as in verl 0.9. "
            f"Earlier versions of verl used data.gen_batch_size={gen_batch_size} instead.",
        )
    if inert.get(f"{ACTOR}.fsdp_config.model_dtype") not in (None, "fp32", "float32"):
        yield CodedWarning(
            "unused_model_dtype",
            f"{ACTOR}.fsdp_config.model_dtype has no effect, since weights are always float32 here. In verl it keeps "
            "them in 16 bits, where most of a small update is rounded away. "
            "So the same learning rate moves the model further here.",
        )
    if validation.temperature and validation.do_sample is not True:
        if validation.greedy:
            outcome = "Validation is greedy here, but verl 0.9 would sample."
        else:
            outcome = "Validation samples here, but early versions of verl would be greedy."
        yield CodedWarning(
            "ambiguous_validation_sampling",
            f"val_kwargs.temperature is set without val_kwargs.do_sample=true. {outcome} "
            "Set do_sample=true to sample, or temperature=0 for greedy answers.",
        )
