"""The plan's rows and warnings about the algorithm: what a step samples, what it trains on, and the loss."""

import math
from collections.abc import Iterator

from rlcore.coded_warning import CodedWarning
from rlcore.settings.names import FIXED_AGGREGATION, GROUP_ESTIMATORS
from rlcore.settings.schema import Settings
from rlcore.settings.schema.correction import bounds_of
from rlcore.settings.schema.distillation import DistillationLossSettings, DistillationSettings
from rlcore.settings.schema.roles import ActorSettings, CriticSettings, WeightsSettings
from rlcore.settings.verl_keys import ACTOR, ROLLOUT
from trainer.plan.sampling import describe_replay
from trainer.wording import count


def describe_model(model: WeightsSettings) -> str:
    path = model.path or "not set"
    if not model.uses_lora:
        return path
    if model.lora_adapter_path:
        return f"{path}, with the adapter {model.lora_adapter_path}"
    return f"{path}, with LoRA of rank {model.lora_rank}"


def describe_algorithm(settings: Settings) -> dict[str, str]:
    """Returns the text of each plan row by its label. Rows with nothing to say are left out."""
    rows = {
        "Each step": _describe_step(settings),
        "Samples": "; ".join(_describe_sample_handling(settings)),
        "Updates": _describe_updates(settings.actor_rollout_ref.actor, settings),
        "Loss": ", ".join(_describe_loss(settings)),
        "Teacher": _describe_teachers(settings.distillation),
        "Critic": _describe_critic(settings) if settings.uses_critic else "",
    }
    return {label: text for label, text in rows.items() if text}


def algorithm_warnings(settings: Settings, steps: int | None) -> Iterator[CodedWarning]:
    """Yields warnings about algorithm settings that conflict. `steps` is the run's length, if it is known."""
    rollout = settings.actor_rollout_ref.rollout
    actor = settings.actor_rollout_ref.actor
    algorithm = settings.algorithm
    if settings.uses_advantages and rollout.n == 1 and algorithm.adv_estimator in GROUP_ESTIMATORS:
        yield CodedWarning(
            "group_size_one",
            f"{ROLLOUT}.n is 1, so {algorithm.adv_estimator.upper()} has no other samples to compare a sample with, "
            "and the advantage is just the reward. Set it to between 4 and 16.",
        )
    if settings.uses_advantages and actor.has_kl_loss and algorithm.use_kl_in_reward:
        yield CodedWarning(
            "double_kl_penalty",
            f"the KL penalty is applied twice: in the loss by {ACTOR}.use_kl_loss, "
            "and in the reward by algorithm.use_kl_in_reward. Turn one of them off.",
        )
    if settings.uses_advantages and algorithm.adv_estimator == "gdpo" and (ignored := _outside_gdpo(settings)):
        yield CodedWarning(
            "outside_gdpo",
            f"gdpo trains only on the parts in algorithm.gdpo_reward_keys, so {', '.join(ignored)} changes only the "
            "logged reward. The part overlong_reward is the overlong penalty, and score is the whole shaped reward.",
        )
    if settings.uses_advantages and settings.policy_loss_mode == "gspo" and actor.clip_bounds[0] > 0.01:
        yield CodedWarning(
            "wide_gspo_clip_range",
            "gspo clips the probability ratio of a whole response, which stays very near 1, so a lower clip ratio of "
            f"{actor.clip_bounds[0]:g} rarely applies. Its paper uses {ACTOR}.clip_ratio_low=0.0003 "
            "and clip_ratio_high=0.0004.",
        )
    if settings.uses_critic and steps and settings.trainer.critic_warmup > steps:
        yield CodedWarning(
            "long_critic_warmup",
            f"trainer.critic_warmup={settings.trainer.critic_warmup} is longer than the run's {count(steps, 'step')}, "
            "so the actor is never trained. Lower it.",
        )
    if settings.actor_rollout_ref.model.uses_lora and 0 < actor.optim.lr <= 1e-6:
        yield CodedWarning(
            "low_lora_learning_rate",
            f"{ACTOR}.optim.lr={actor.optim.lr:g} is low for LoRA, which usually needs ten times the learning rate "
            "of full fine-tuning. Raise it.",
        )


def _describe_step(settings: Settings) -> str:
    data = settings.data
    samples = settings.actor_rollout_ref.rollout.n
    text = (
        f"{count(data.train_batch_size, 'prompt')} x {count(samples, 'sample')} = "
        f"{count(data.train_batch_size * samples, 'sequence')}, "
        f"each with up to {data.max_prompt_length} prompt tokens and {data.max_response_length} response tokens"
    )
    if settings.uses_advantages and settings.algorithm.adv_estimator == "remax":
        text += ", and a greedy answer to each prompt as its baseline"
    return text


def _describe_sample_handling(settings: Settings) -> Iterator[str]:
    """Yields a phrase for each setting that filters samples or reshapes their rewards."""
    algorithm = settings.algorithm
    overlong = settings.reward.overlong_buffer
    data = settings.data
    if not settings.uses_advantages:
        if algorithm.cut_off.mask:
            yield "truncated samples are masked"
        return
    if algorithm.curriculum:
        yield "from the second epoch on, prompts that are always or never solved are drawn less often"
    if algorithm.filter_groups.enable:
        most = algorithm.filter_groups.max_num_gen_batches * (data.gen_batch_size or data.train_batch_size)
        limit = f", from at most {count(most, 'prompt')} a step" if most > 0 else ""
        yield f"groups that tie on {algorithm.filter_groups.metric} are replaced{limit}"
    if algorithm.redraw.attempts > 1:
        yield f"a step with no good sample is sampled up to {algorithm.redraw.attempts} times"
    if algorithm.reward_discount < 1:
        yield f"rewards are discounted by {algorithm.reward_discount:g} a token"
    if overlong.enable:
        start = (overlong.max_resp_len or data.max_response_length) - overlong.len
        yield f"a penalty grows to {overlong.penalty_factor:g} over the {overlong.len} tokens after the first {start}"
    effects = {"are masked": algorithm.cut_off.mask, "get reward 0": algorithm.cut_off.zero_reward}
    if any(effects.values()):
        yield f"truncated samples {' and '.join(effect for effect, is_on in effects.items() if is_on)}"
    if algorithm.zero_negative_advantages:
        yield "negative advantages count as 0"
    if algorithm.use_pf_ppo:
        yield f"they are resampled with replacement, weighted by {algorithm.pf_ppo.reweight_method}"


def _outside_gdpo(settings: Settings) -> list[str]:
    """The settings that change the reward, but none of the parts that GDPO reads."""
    algorithm = settings.algorithm
    keys = algorithm.gdpo_reward_keys
    shaping = {
        "algorithm.reward_discount": algorithm.reward_discount < 1,
        "algorithm.cut_off.zero_reward": algorithm.cut_off.zero_reward,
        "reward.overlong_buffer": settings.reward.overlong_buffer.enable and "overlong_reward" not in keys,
    }
    ignored = [key for key, is_on in shaping.items() if is_on and "score" not in keys]
    return [*ignored, "algorithm.use_kl_in_reward"] if algorithm.use_kl_in_reward else ignored


def _describe_updates(role: ActorSettings | CriticSettings, settings: Settings) -> str:
    batch = settings.data.train_batch_size
    mini_batch_size = role.ppo_mini_batch_size
    epochs = role.ppo_epochs
    assert mini_batch_size and epochs
    size = min(mini_batch_size, batch)
    sequences = count(size * settings.actor_rollout_ref.rollout.n, "sequence")
    text = f"{count(math.ceil(batch / size) * epochs, 'update')} a step, on {count(size, 'prompt')} ({sequences})"
    if batch % size:
        text += f"; the last of a pass has {count(batch % size, 'prompt')}"
    if epochs > 1:
        text += f"; {epochs} passes over the samples"
    if mini_batch_size > batch:
        text += f"; ppo_mini_batch_size={mini_batch_size} exceeds the batch size, so the whole batch is used"
    return text


def _describe_loss(settings: Settings) -> Iterator[str]:
    actor = settings.actor_rollout_ref.actor
    algorithm = settings.algorithm
    correction = settings.correction
    low, high = actor.clip_bounds
    loss = settings.policy_loss_mode
    distillation = settings.distillation.distillation_loss
    if not settings.uses_advantages:
        yield from (_describe_distillation_loss(distillation), actor.loss_agg_mode, "no task rewards")
        return
    yield algorithm.adv_estimator.upper()
    if loss != "vanilla":
        yield "reinforce loss" if correction.replaces_policy_loss else f"{loss} loss"
    if loss in ("vanilla", "gspo", "cispo", "clip_cov"):
        yield f"ratio clipped to [{1 - low:g}, {1 + high:g}]"
    yield FIXED_AGGREGATION.get(loss, actor.loss_agg_mode)
    yield from describe_replay(settings)
    if correction.bypass_mode:
        yield "against the sampler's log-probs"
    if correction.rollout_is:
        lowest, highest = bounds_of(correction.rollout_is_threshold)
        limits = f"up to {highest:g}" if lowest is None else f"that are 0 outside [{lowest:g}, {highest:g}]"
        yield f"{correction.rollout_is} importance weights {limits}"
    if correction.normalizes_weights:
        yield "divided by their mean"
    for mode, threshold in correction.rejection_tests:
        yield f"rejection by {mode} at {threshold}"
    if actor.entropy_coeff:
        yield f"entropy bonus {actor.entropy_coeff:g}"
    if actor.has_kl_loss:
        end = "" if actor.kl_loss_final_coef is None else f" going to {actor.kl_loss_final_coef:g}"
        yield f"{actor.kl_loss_type} loss {actor.kl_loss_coef:g}{end}"
    if algorithm.use_kl_in_reward:
        yield f"{algorithm.kl_penalty} in the reward {algorithm.kl_ctrl.kl_coef:g} ({algorithm.kl_ctrl.type})"
    if settings.distills:
        yield f"{distillation.distillation_loss_coef:g} x {_describe_distillation_loss(distillation)}"
    elif not settings.uses_reference:
        yield "no KL term, no reference model"


def _describe_distillation_loss(loss: DistillationLossSettings) -> str:
    text = f"distillation by {loss.loss_mode}"
    if loss.uses_top_k:
        text += f" over the teacher's top {loss.topk}"
    return f"{text} as a policy gradient" if loss.use_policy_gradient else text


def _describe_teachers(distillation: DistillationSettings) -> str:
    teachers = list(distillation.teachers.values())
    if len(teachers) == 1:
        return str(teachers[0].model_path)
    return "; ".join(f"{each.model_path} where {distillation.teacher_key} is {each.key}" for each in teachers)


def _describe_critic(settings: Settings) -> str:
    critic = settings.critic_like_actor
    warmup = settings.trainer.critic_warmup
    text = f"{describe_model(critic.model)}; learning rate {critic.optim.lr:g}; {_describe_updates(critic, settings)}"
    if warmup > 1:
        text += f"; the actor starts at step {warmup}"
    return text
