"""Reads the settings as a whole: what cannot hold together, what does nothing, and what verl read otherwise."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from rlcore.settings.schema import OtherLogger, OutcomeSettings, Settings
from rlcore.settings.verl_keys import ACTOR, ROLLOUT

# Keys that verl dropped by 0.4, when its defaults changed.
_EARLY_KEYS = (f"{ACTOR}.fsdp_config.grad_offload", "trainer.remove_previous_ckpt_in_save")


def contradictions(settings: Settings) -> Iterator[str]:
    trainer, prompt = settings.trainer, settings.data.max_prompt_length
    limit = settings.actor_rollout_ref.rollout.max_model_len
    if limit and limit < prompt + settings.longest_response:
        yield (
            f"{ROLLOUT}.max_model_len={limit} is below the limits of {prompt} + {settings.longest_response} tokens, "
            "and a response is never shortened to fit. Raise it, or lower the limits."
        )
    if not (trainer.total_epochs or trainer.total_training_steps or trainer.val_only):
        yield "trainer.total_epochs=0 trains nothing. To validate alone, set trainer.val_only=true."


def idle_settings(settings: Settings) -> Iterator[tuple[str, str]]:
    """Settings that act in other launches and not in this one, each with the reason."""
    actor, rollout = settings.actor_rollout_ref.actor, settings.actor_rollout_ref.rollout
    reward, custom, trainer = settings.reward, settings.custom_reward_function, settings.trainer
    held_out = rollout.val_kwargs
    by_reason: dict[str, dict[str, object]] = {
        "every worker has a whole engine": {
            f"{ROLLOUT}.tensor_model_parallel_size": rollout.name == "native" and rollout.tensor_model_parallel_size > 1
        },
        f"{ACTOR}.use_kl_loss is off": {
            f"{ACTOR}.kl_loss_coef": not actor.use_kl_loss and actor.kl_loss_coef not in (0, 0.001)
        },
        "validation is greedy": {
            f"{ROLLOUT}.val_kwargs.top_p": held_out.greedy and held_out.top_p < 1,
            f"{ROLLOUT}.val_kwargs.top_k": held_out.greedy and held_out.top_k > 0,
        },
        "custom_reward_function scores every row": {
            "reward.default": custom.path and reward.default,
            "reward.gsm8k_method": custom.path and reward.gsm8k_method != "strict",
            "reward.outcomes": custom.path and reward.outcomes != OutcomeSettings(),
        },
        "custom_reward_function.path is not set": {
            "custom_reward_function.name": not custom.path and custom.name != "compute_score",
            "custom_reward_function.reward_kwargs": not custom.path and custom.reward_kwargs,
            "reward.reward_manager.name": not custom.path and reward.reward_manager.name != "naive",
        },
        "only the batch manager passes these on, as in verl; custom_reward_function.reward_kwargs always go": {
            "reward.reward_kwargs": reward.reward_kwargs and not (custom.path and reward.reward_manager.name == "batch")
        },
        "trainer.resume_mode is not resume_path": {
            "trainer.resume_from_path": trainer.resume_from_path and trainer.resume_mode != "resume_path"
        },
        "the trackers are wandb and tensorboard": {
            f"trainer.logger={name}": name in trainer.logger for name in get_args(OtherLogger)
        },
    }
    return ((key, reason) for reason, keys in by_reason.items() for key, is_idle in keys.items() if is_idle)


def changed_meanings(settings: Settings, inert: Mapping[str, Any], overridden: Sequence[str]) -> Iterator[str]:
    """Where some version of verl ran another experiment from the same keys. `inert` has those with no effect."""
    actor, held_out = settings.actor_rollout_ref.actor, settings.actor_rollout_ref.rollout.val_kwargs
    if (beta := inert.get("algorithm.kl_ctrl.kl_coef")) and not actor.use_kl_loss:
        yield (
            f"algorithm.kl_ctrl.kl_coef is {beta}, but no KL term is on. Up to verl 0.3 that key alone put a KL "
            f"penalty in the reward. For a KL term, set {ACTOR}.use_kl_loss=true and kl_loss_coef."
        )
    early = [key for key in _EARLY_KEYS if key in inert]
    if early and not actor.entropy_coeff and f"{ACTOR}.entropy_coeff" not in overridden:
        yield (
            f"{early[0]} is a key of early verl. Up to 0.3, {ACTOR}.entropy_coeff was 0.001 unless set, "
            "and there was no dual clip. Here it is 0."
        )
    if actor.clip_ratio != 0.2 and None in (actor.clip_ratio_low, actor.clip_ratio_high):
        yield (
            f"{ACTOR}.clip_ratio={actor.clip_ratio:g} sets each bound that is not given. Since 0.4, verl leaves "
            "those at 0.2. Give clip_ratio_low and clip_ratio_high to say which you mean."
        )
    if (drawn := inert.get("data.gen_batch_size")) not in (None, settings.data.train_batch_size):
        yield (
            f"a step has data.train_batch_size={settings.data.train_batch_size} prompts, as in verl 0.9. "
            f"Earlier versions drew data.gen_batch_size={drawn}."
        )
    if inert.get(f"{ACTOR}.fsdp_config.model_dtype") not in (None, "fp32", "float32"):
        yield (
            f"{ACTOR}.fsdp_config.model_dtype made verl step 16-bit weights, which rounds most of a small step "
            "away. Here the whole step counts, so the same learning rate moves the model further."
        )
    if held_out.temperature and held_out.do_sample is not True:
        here = "is greedy, where verl 0.9 samples" if held_out.greedy else "samples, where early verl was greedy"
        yield f"val_kwargs has a temperature without do_sample=true, so validation {here}."
