"""Finds the supported settings that have no effect in this launch, because of its other settings."""

from collections.abc import Iterator, Mapping
from typing import get_args

from rlcore.settings.engines import TESTED_VERSIONS
from rlcore.settings.names import ESTIMATORS, FIXED_AGGREGATION, POLICY_LOSSES
from rlcore.settings.schema import Settings
from rlcore.settings.schema.reward import OutcomeSettings
from rlcore.settings.schema.trainer import OtherLogger
from rlcore.settings.superseded import superseded_settings
from rlcore.settings.verl_keys import ACTOR, MODEL, REF, ROLLOUT, TEACHERS

_ESTIMATORS_USING = {
    "gamma": ("gae", "reinforce_plus_plus"),
    "lam": ("gae",),
    "norm_adv_by_std_in_grpo": ("grpo", "grpo_passk", "gdpo"),
    **dict.fromkeys(["gdpo_reward_keys", "gdpo_reward_weights"], ("gdpo",)),
    "estimator_kwargs": (),
}
_LOSSES_USING = {
    "clip_ratio_c": ("vanilla", "dppo_tv", "dppo_kl"),
    "policy_loss.dro_beta": ("dro",),
    **dict.fromkeys(
        ["clip_ratio", "clip_ratio_low", "clip_ratio_high"], set(POLICY_LOSSES) - {"sapo", "gpg", "kl_cov", "dro"}
    ),
    **dict.fromkeys(["tau_pos", "tau_neg"], ("sapo",)),
    **{f"policy_loss.clip_cov_{name}": ("clip_cov",) for name in ("ratio", "lb", "ub")},
    **dict.fromkeys(["policy_loss.kl_cov_ratio", "policy_loss.ppo_kl_coef"], ("kl_cov",)),
    "policy_loss.loss_kwargs": (),
}


def idle_settings(settings: Settings, stated: Mapping[str, str]) -> dict[str, str]:
    """Returns the launch's keys that have no effect, each with the reason.

    `stated` maps each key, as the launch spells it, to the setting that it means.
    """
    off = [*superseded_settings(settings), *_switched_off(settings)]
    return dict(_overruled(settings)) | {
        spelling: reason
        for spelling, key in stated.items()
        for section, reason in off
        if f"{key}.".startswith(f"{section}.") and not key.endswith((".enable", ".enabled"))
    }


def unused_sections(settings: Settings) -> dict[str, str]:
    """The keys and whole sections that this launch never reads, each with the reason. They may hold any value."""
    return dict([*_also_unread(settings), *_switched_off(settings)])


def _also_unread(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields further unused keys, each with the reason.

    Launch scripts often set these out of habit, so the plan lists them only if they hold a placeholder.
    """
    actor = settings.actor_rollout_ref.actor
    if not actor.use_kl_loss:
        for name in ("kl_loss_coef", "kl_loss_type"):
            yield f"{ACTOR}.{name}", f"{ACTOR}.use_kl_loss is off"
    if not settings.uses_reference:
        yield REF, "no KL term needs a reference model"
    if not settings.reward.reward_model.enable:
        yield "reward_model.model", "the reward model is off"
    if not settings.data.val_files:
        for key in (f"{ROLLOUT}.val_kwargs", "data.val_max_samples"):
            yield key, "data.val_files is not set"
    if not settings.custom_reward_function.path:
        for name in ("name", "reward_kwargs"):
            yield f"custom_reward_function.{name}", "custom_reward_function.path is not set"
    if settings.trainer.resume_mode != "resume_path":
        yield "trainer.resume_from_path", "trainer.resume_mode is not resume_path"
    if settings.trainer.total_training_steps:
        yield "trainer.total_epochs", "trainer.total_training_steps is set"
    for section, optim in ((f"{ACTOR}.optim", actor.optim), ("critic.optim", settings.critic.optim)):
        if optim.lr_scheduler_type != "cosine":
            for name in ("min_lr_ratio", "num_cycles"):
                yield f"{section}.{name}", "lr_scheduler_type is not cosine"
    if settings.health.action != "rollback":
        yield "health.lr_factor", "health.action is not rollback"


def _switched_off(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields the keys and sections of features that are turned off, each with the reason."""
    yield from _unused_by_method(settings)
    algorithm = settings.algorithm
    reward = settings.reward
    roles = settings.actor_rollout_ref
    estimator = algorithm.adv_estimator
    loss = settings.policy_loss_mode
    correction = settings.correction
    for name, users in _ESTIMATORS_USING.items():
        if estimator in ESTIMATORS and estimator not in users:
            yield f"algorithm.{name}", f"the estimator is {estimator}"
    for name, losses in _LOSSES_USING.items():
        if loss in POLICY_LOSSES and loss not in losses:
            yield f"{ACTOR}.{name}", f"the policy loss is {loss}"
    lora = "lora_alpha target_modules exclude_modules"
    control = algorithm.kl_ctrl.type
    weights = "rollout_is_threshold rollout_is_batch_normalize"
    multi_turn = roles.rollout.multi_turn
    agent = roles.rollout.agent
    limits = (
        "max_assistant_turns max_user_turns max_parallel_calls max_tool_response_length tool_response_truncate_side "
        "tool_timeout_seconds"
    )
    for is_off, section, names, reason in [
        (control != "adaptive", "algorithm.kl_ctrl.", "target_kl horizon", f"kl_ctrl.type is {control}"),
        (control != "linear", "algorithm.kl_ctrl.", "final_kl_coef", f"kl_ctrl.type is {control}"),
        (not algorithm.use_kl_in_reward, "algorithm.", "kl_ctrl kl_penalty", "algorithm.use_kl_in_reward is off"),
        (not roles.actor.use_kl_loss, f"{ACTOR}.", "kl_loss_final_coef", f"{ACTOR}.use_kl_loss is off"),
        (not algorithm.use_pf_ppo, "algorithm.", "pf_ppo", "algorithm.use_pf_ppo is off"),
        (not algorithm.filter_groups.enable, "", "algorithm.filter_groups data.gen_batch_size", "no group is filtered"),
        (algorithm.redraw.attempts == 1, "algorithm.redraw.", "good_accuracy", "algorithm.redraw.attempts is 1"),
        (not correction.rollout_is, "algorithm.rollout_correction.", weights, "there are no importance weights"),
        (not correction.rollout_rs, "algorithm.rollout_correction.", "rollout_rs_threshold", "rollout_rs is not set"),
        (not correction.bypass_mode, "algorithm.rollout_correction.", "loss_type", "bypass_mode is off"),
        (
            correction.replaces_policy_loss,
            f"{ACTOR}.policy_loss.",
            "loss_mode",
            "the loss_type of bypass mode is reinforce",
        ),
        (
            correction.bypass_mode and not correction.replaces_policy_loss,
            "",
            f"algorithm.rollout_correction.rollout_is {ACTOR}.tis_imp_ratio_cap",
            "algorithm.rollout_correction.bypass_mode is on, which has no importance weights",
        ),
        (reward.reward_manager.name != "gdpo", "reward.reward_manager.", "experiment_name", "the manager is not gdpo"),
        (not reward.overlong_buffer.enable, "reward.", "overlong_buffer", "the overlong buffer is off"),
        (not reward.reward_model.enable, "reward.", "reward_model", "the reward model is off"),
        *(
            entry
            for role, model in ((f"{MODEL}.", roles.model), ("critic.model.", settings.critic.model))
            for entry in (
                (not model.uses_lora, role, lora, "LoRA is off"),
                (model.lora_adapter_path, role, f"lora_rank {lora}", "the adapter of lora_adapter_path has its own"),
            )
        ),
        *(
            (name != roles.rollout.name, f"{ROLLOUT}.engine_kwargs.", name, f"the engine is {roles.rollout.name}")
            for name in TESTED_VERSIONS
        ),
        (roles.rollout.name != "native", f"{ROLLOUT}.", "speculative_drafts", f"the engine is {roles.rollout.name}"),
        (
            not multi_turn.has_tools and not agent.agent_loop_config_path,
            f"{ROLLOUT}.multi_turn.",
            limits,
            "there are no tools",
        ),
        (not multi_turn.environment_path, f"{ROLLOUT}.multi_turn.", "environment_name", "environment_path is not set"),
        (not agent.path, f"{ROLLOUT}.agent.", "name", f"{ROLLOUT}.agent.path is not set"),
        (True, f"{REF}.fsdp_config.", "optimizer_offload", "the reference has no optimizer"),
        (roles.model.uses_lora, f"{REF}.", "fsdp_config", "the reference is the actor with its adapters off"),
        (
            not settings.streams,
            "pipeline.",
            "max_lag when_full max_generating max_queued",
            "nothing is generated ahead",
        ),
        (not settings.pipelined, "pipeline.", "rollout_gpus weight_update_interval", "the hybrid engine is on"),
        (settings.pipelined, "", f"pipeline.partial_rollouts {ROLLOUT}.free_cache_engine", "the engines never stop"),
        (settings.health.action != "rollback", "health.", "max_rollbacks", "health.action is not rollback"),
        (not settings.trainer.profile_steps, "trainer.", "profile_operators", "trainer.profile_steps is empty"),
        (not settings.uses_critic, "", "critic trainer.critic_warmup", "only gae has a critic"),
    ]:
        yield from ((section + name, reason) for name in names.split() if is_off)


def _unused_by_method(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields the keys and sections that this way of training does not read, each with the reason."""
    distillation = settings.distillation
    loss = distillation.distillation_loss
    section = "distillation.distillation_loss"
    policy_loss = _under(ACTOR, "policy_loss entropy_coeff use_kl_loss kl_loss_coef kl_loss_final_coef kl_loss_type")
    policy_loss += _under(ACTOR, "clip_ratio clip_ratio_low clip_ratio_high clip_ratio_c")
    if settings.sft.enable:
        unread = [ROLLOUT, REF, "actor_rollout_ref.hybrid_engine", "algorithm", "distillation", "pipeline", "health"]
        unread += ["reward", "custom_reward_function", *policy_loss]
        unread += _under(ACTOR, "ppo_mini_batch_size ppo_epochs shuffle tis_imp_ratio_cap")
        unread += _under("data", "max_prompt_length max_response_length reward_fn_key prompt_key")
        unread += _under("trainer", "plugins rollout_data_dir validation_data_dir log_val_generations show_answers")
        yield from dict.fromkeys(unread, "supervised fine-tuning has no samples and no rewards").items()
        return
    yield "sft", "sft.enable is off"
    if not distillation.enabled:
        yield "distillation", "distillation.enabled is off"
        return
    if not loss.use_task_rewards:
        unread = [*policy_loss, f"{section}.distillation_loss_coef", "reward.overlong_buffer"]
        unread += _under("algorithm", "adv_estimator norm_adv_by_std_in_grpo use_kl_in_reward reward_discount")
        unread += _under("algorithm", "zero_negative_advantages cut_off.zero_reward gamma lam estimator_kwargs")
        unread += [*_under("algorithm", "kl_ctrl kl_penalty"), *_under(ACTOR, "tau_pos tau_neg")]
        if not loss.use_policy_gradient:  # only a policy gradient has ratios and importance weights
            unread += ["algorithm.rollout_correction", f"{ACTOR}.tis_imp_ratio_cap"]
        yield from dict.fromkeys(unread, "the distillation loss is the whole loss").items()
    if not loss.use_policy_gradient:
        unread = _under(section, "policy_loss_mode clip_ratio clip_ratio_low clip_ratio_high")
        yield from dict.fromkeys(unread, f"{section}.use_policy_gradient is off").items()
    if not loss.uses_top_k:
        yield f"{section}.log_prob_min_clamp", f"the distillation loss is {loss.loss_mode}"
    if not loss.uses_top_k and not settings.data.val_files:
        yield f"{section}.topk", f"the distillation loss is {loss.loss_mode}, and data.val_files is not set"
    if len(distillation.teachers) == 1:
        unread = ["distillation.teacher_key", *(f"{TEACHERS}.{name}.key" for name in distillation.teachers)]
        yield from dict.fromkeys(unread, "the one teacher teaches every row").items()


def _under(section: str, names: str) -> list[str]:
    return [f"{section}.{name}" for name in names.split()]


def _overruled(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yields the keys whose value asks for something that another setting rules out, each with the reason."""
    actor = settings.actor_rollout_ref.actor
    rollout = settings.actor_rollout_ref.rollout
    reward = settings.reward
    custom = settings.custom_reward_function
    trainer = settings.trainer
    validation = rollout.val_kwargs
    by_reason: dict[str, dict[str, object]] = {
        "the native engine always uses one device": {
            f"{ROLLOUT}.tensor_model_parallel_size": rollout.name == "native" and rollout.tensor_model_parallel_size > 1
        },
        f"{ACTOR}.use_kl_loss is off": {
            f"{ACTOR}.kl_loss_coef": not actor.use_kl_loss and actor.kl_loss_coef not in (0, 0.001)
        },
        f"{actor.policy_loss.loss_mode} always aggregates with seq-mean-token-mean": {
            f"{ACTOR}.loss_agg_mode": actor.loss_agg_mode
            not in ("token-mean", FIXED_AGGREGATION.get(actor.policy_loss.loss_mode, actor.loss_agg_mode))
            and not (actor.entropy_coeff or actor.has_kl_loss or settings.distills)
        },
        "only gae has a critic": {"critic.enable": settings.critic.enable and not settings.uses_critic},
        "validation is greedy": {
            f"{ROLLOUT}.val_kwargs.top_p": validation.greedy and validation.top_p < 1,
            f"{ROLLOUT}.val_kwargs.top_k": validation.greedy and validation.top_k > 0,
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
        "only the batch manager passes these on, as in verl; custom_reward_function.reward_kwargs are always passed": {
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
