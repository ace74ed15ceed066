"""Warnings for keys that meant something else in some version of verl."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import ACTOR

# Keys that verl dropped by 0.4, when its defaults changed.
_EARLY_KEYS = (f"{ACTOR}.fsdp_config.grad_offload", "trainer.remove_previous_ckpt_in_save")


def changed_meanings(settings: Settings, inert: Mapping[str, Any], stated: Collection[str]) -> Iterator[str]:
    """Yields the warnings. `inert` has the keys with no effect, and `stated` has the settings that the launch sets."""
    actor = settings.actor_rollout_ref.actor
    validation = settings.actor_rollout_ref.rollout.val_kwargs
    algorithm = settings.algorithm
    reward = settings.reward
    beta = algorithm.kl_ctrl.kl_coef
    if "algorithm.kl_ctrl.kl_coef" in stated and beta and not (actor.use_kl_loss or algorithm.use_kl_in_reward):
        yield (
            f"algorithm.kl_ctrl.kl_coef is {beta}, but no KL term is on. Up to verl 0.3 that key alone put a KL "
            "penalty in the reward. For that, set algorithm.use_kl_in_reward=true."
        )
    early = [key for key in _EARLY_KEYS if key in inert or key in stated]
    if "algorithm.kl_ctrl.kl_coef" in stated and "algorithm.use_kl_in_reward" not in stated:
        early.append("algorithm.kl_ctrl.kl_coef without use_kl_in_reward")
    if early and not actor.entropy_coeff and f"{ACTOR}.entropy_coeff" not in stated:
        yield (
            f"{early[0]} is a sign of early verl. Up to 0.3, {ACTOR}.entropy_coeff was 0.001 unless set, "
            "and there was no dual clip. Here it is 0."
        )
    if actor.clip_ratio != 0.2 and None in (actor.clip_ratio_low, actor.clip_ratio_high):
        yield (
            f"{ACTOR}.clip_ratio={actor.clip_ratio:g} sets each bound that is not given. Since 0.4, verl leaves "
            "those at 0.2. Give clip_ratio_low and clip_ratio_high to say which you mean."
        )
    if (
        reward.overlong_buffer.enable
        and reward.reward_manager.name != "dapo"
        and "reward.reward_manager.name" in stated
    ):
        yield "the overlong buffer acts under every reward manager. In verl, only the dapo manager applied it."
    if reward.reward_model.enable and settings.custom_reward_function.path and not reward.weights:
        yield (
            "training uses the reward model's score, and custom_reward_function is only logged. verl 0.9 trains on the "
            "function. For a sum, set reward.weights.reward_model and reward.weights.accuracy."
        )
    drawn = settings.data.gen_batch_size
    if drawn not in (None, settings.data.train_batch_size) and not algorithm.filter_groups.enable:
        yield (
            f"a step has data.train_batch_size={settings.data.train_batch_size} prompts, as in verl 0.9. "
            f"Earlier versions drew data.gen_batch_size={drawn}."
        )
    if inert.get(f"{ACTOR}.fsdp_config.model_dtype") not in (None, "fp32", "float32"):
        yield (
            f"{ACTOR}.fsdp_config.model_dtype made verl update 16-bit weights, which rounds most of a small update "
            "away. Here weights are float32, so the same learning rate moves the model further."
        )
    if validation.temperature and validation.do_sample is not True:
        here = "is greedy, where verl 0.9 samples" if validation.greedy else "samples, where early verl was greedy"
        yield f"val_kwargs has a temperature without do_sample=true, so validation {here}."
