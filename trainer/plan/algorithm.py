"""The plan's lines on the algorithm: what a step samples, what it trains on, and how."""

from collections.abc import Iterator

from rlcore.settings.names import FIXED_AGGREGATION, GROUP_ESTIMATORS
from rlcore.settings.schema import Settings
from rlcore.settings.schema.roles import ActorSettings, CriticSettings, WeightsSettings
from rlcore.settings.verl_keys import ACTOR, ROLLOUT
from trainer.wording import count


def describe_model(model: WeightsSettings) -> str:
    lora = f"the adapter {model.lora_adapter_path}" if model.lora_adapter_path else f"LoRA of rank {model.lora_rank}"
    return (model.path or "not set") + f", with {lora}" * model.uses_lora


def describe_algorithm(settings: Settings) -> dict[str, str]:
    rows = {
        "Each step": _step(settings),
        "Samples": "; ".join(_selection(settings)),
        "Updates": _updates(settings.actor_rollout_ref.actor, settings),
        "Loss": ", ".join(_loss(settings)),
        "Critic": _critic(settings) if settings.uses_critic else "",
    }
    return {label: text for label, text in rows.items() if text}


def algorithm_warnings(settings: Settings, steps: int | None) -> Iterator[str]:
    """`steps` is the run's length, if that is known."""
    rollout, actor, algorithm = settings.actor_rollout_ref.rollout, settings.actor_rollout_ref.actor, settings.algorithm
    if rollout.n == 1 and algorithm.adv_estimator in GROUP_ESTIMATORS:
        yield (
            f"{ROLLOUT}.n is 1, so {algorithm.adv_estimator.upper()} has no group to compare a sample with, "
            "and its advantage is the bare reward. Use 4 to 16."
        )
    if actor.has_kl_loss and algorithm.use_kl_in_reward:
        yield f"the KL divergence counts twice, by {ACTOR}.use_kl_loss and by algorithm.use_kl_in_reward."
    if actor.policy_loss.loss_mode == "gspo" and actor.clip_bounds[0] > 0.01:
        yield "gspo clips a whole response's ratio, which stays near 1. Its paper's bounds are 0.0003 and 0.0004."
    if settings.uses_critic and steps and settings.trainer.critic_warmup > steps:
        yield f"trainer.critic_warmup={settings.trainer.critic_warmup} outlasts the run, so the actor never learns."
    if settings.actor_rollout_ref.model.uses_lora and 0 < actor.optim.lr <= 1e-6:
        yield f"LoRA usually needs ten times a whole model's learning rate, and {ACTOR}.optim.lr is {actor.optim.lr:g}."


def _step(settings: Settings) -> str:
    data, samples = settings.data, settings.actor_rollout_ref.rollout.n
    return (
        f"{count(data.train_batch_size, 'prompt')} x {count(samples, 'sample')} = "
        f"{count(data.train_batch_size * samples, 'sequence')}, "
        f"of up to {data.max_prompt_length} + {data.max_response_length} tokens"
    ) + ", and a greedy answer to each prompt as its baseline" * (settings.algorithm.adv_estimator == "remax")


def _selection(settings: Settings) -> Iterator[str]:
    algorithm, overlong, data = settings.algorithm, settings.reward.overlong_buffer, settings.data
    if algorithm.filter_groups.enable:
        most = algorithm.filter_groups.max_num_gen_batches * (data.gen_batch_size or data.train_batch_size)
        limit = f", from at most {count(most, 'prompt')} a step" * (most > 0)
        yield f"groups that tie on {algorithm.filter_groups.metric} are replaced{limit}"
    if algorithm.redraw.attempts > 1:
        yield f"a step with no good sample is drawn up to {algorithm.redraw.attempts} times"
    if algorithm.reward_discount < 1:
        yield f"rewards are discounted by {algorithm.reward_discount:g} a token"
    if overlong.enable:
        start = (overlong.max_resp_len or data.max_response_length) - overlong.len
        yield f"a penalty grows to {overlong.penalty_factor:g} over the {overlong.len} tokens after the first {start}"
    fates = {"are masked": algorithm.cut_off.mask, "earn 0": algorithm.cut_off.zero_reward}
    if any(fates.values()):
        yield f"cut-off ones {' and '.join(fate for fate, is_on in fates.items() if is_on)}"
    if algorithm.zero_negative_advantages:
        yield "negative advantages count as 0"
    if algorithm.use_pf_ppo:
        yield f"they are drawn with replacement, weighted by {algorithm.pf_ppo.reweight_method}"


def _updates(role: ActorSettings | CriticSettings, settings: Settings) -> str:
    batch, asked, epochs = settings.data.train_batch_size, role.ppo_mini_batch_size, role.ppo_epochs
    assert asked and epochs
    size = min(asked, batch)
    sequences = count(size * settings.actor_rollout_ref.rollout.n, "sequence")
    text = f"{count(-(-batch // size) * epochs, 'update')} a step, on {count(size, 'prompt')} ({sequences})"
    if batch % size:
        text += f"; the last of a pass has {count(batch % size, 'prompt')}"
    if epochs > 1:
        text += f"; {epochs} passes over the samples"
    if asked > batch:
        text += f"; ppo_mini_batch_size={asked} is over the batch, so it is the whole batch"
    return text


def _loss(settings: Settings) -> Iterator[str]:
    actor, algorithm, correction = settings.actor_rollout_ref.actor, settings.algorithm, settings.correction
    (low, high), loss = actor.clip_bounds, actor.policy_loss.loss_mode
    yield algorithm.adv_estimator.upper()
    if loss != "vanilla":
        yield f"{loss} loss"
    if loss in ("vanilla", "gspo", "cispo", "clip_cov"):
        yield f"ratio clipped to [{1 - low:g}, {1 + high:g}]"
    yield FIXED_AGGREGATION.get(loss, actor.loss_agg_mode)
    if correction.bypass_mode:
        yield "against the sampler's log-probs"
    if correction.rollout_is:
        yield f"{correction.rollout_is} importance weights up to {correction.rollout_is_threshold:g}"
    if correction.normalizes_weights:
        yield "divided by their mean"
    if actor.entropy_coeff:
        yield f"entropy bonus {actor.entropy_coeff:g}"
    if actor.has_kl_loss:
        end = "" if actor.kl_loss_final_coef is None else f" going to {actor.kl_loss_final_coef:g}"
        yield f"{actor.kl_loss_type} loss {actor.kl_loss_coef:g}{end}"
    if algorithm.use_kl_in_reward:
        yield f"{algorithm.kl_penalty} in the reward {algorithm.kl_ctrl.kl_coef:g} ({algorithm.kl_ctrl.type})"
    if not settings.uses_reference:
        yield "no KL term or reference"


def _critic(settings: Settings) -> str:
    critic, warmup = settings.critic_like_actor, settings.trainer.critic_warmup
    text = f"{describe_model(critic.model)}; learning rate {critic.optim.lr:g}; {_updates(critic, settings)}"
    return text + f"; the actor starts at step {warmup}" * (warmup > 1)
