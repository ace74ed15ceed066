"""Finds settings that are valid on their own, but conflict with each other."""

from collections.abc import Collection, Iterator

from rlcore.settings.engines import NO_IMAGES_ON_SGLANG, RESERVED_OPTIONS
from rlcore.settings.limits import too_many_samples
from rlcore.settings.names import unknown_names
from rlcore.settings.schema import Settings
from rlcore.settings.schema.correction import CorrectionSettings, bounds_of
from rlcore.settings.schema.distillation import MOST_TEACHERS
from rlcore.settings.verl_keys import ACTOR, MODEL, ROLLOUT, TEACHERS


def contradictions(settings: Settings, stated: Collection[str] = ()) -> Iterator[str]:
    """Yields an error message for each conflict. `stated` has the settings that the launch names or changes."""
    if not settings.trainer.plugins:  # with plugins, the names are checked once those have loaded
        yield from unknown_names(settings)
    yield from _length_conflicts(settings)
    yield from _engine_conflicts(settings)
    yield from _image_conflicts(settings, stated)
    yield from _reward_model_conflicts(settings)
    if settings.sft.enable and settings.trainer.val_only:
        yield "Supervised fine-tuning has no trainer.val_only. To grade a model, use python -m trainer.evaluate."
    if settings.distills:
        yield from _distillation_conflicts(settings)
    if settings.trains_on_samples:
        yield from _algorithm_conflicts(settings)
        yield from too_many_samples(settings)
        yield from _correction_conflicts(settings)
    if settings.streams:
        yield from _pipeline_conflicts(settings)


def _length_conflicts(settings: Settings) -> Iterator[str]:
    trainer = settings.trainer
    if not (trainer.total_epochs or trainer.total_training_steps or trainer.val_only):
        yield "trainer.total_epochs=0 trains nothing. To only validate, set trainer.val_only=true."
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        yield "trainer.resume_mode is resume_path, so set trainer.resume_from_path to a global_step_N folder."
    overlong = settings.reward.overlong_buffer
    limit = overlong.max_resp_len or settings.data.max_response_length
    if overlong.enable and overlong.len > limit:
        yield (
            f"reward.overlong_buffer.len={overlong.len} is over the response limit of {limit} tokens, "
            "so every response would be penalised. DAPO uses a fifth of the limit."
        )


def _engine_conflicts(settings: Settings) -> Iterator[str]:
    rollout = settings.actor_rollout_ref.rollout
    for option in rollout.engine_options:
        if reason := RESERVED_OPTIONS[rollout.name].get(option):
            yield f"{ROLLOUT}.engine_kwargs.{rollout.name}.{option} cannot be set: {reason}. Leave it out."
    temperatures = {"temperature": rollout.temperature, "val_kwargs.temperature": rollout.val_kwargs.temperature}
    for key, temperature in temperatures.items():
        if rollout.name == "vllm" and temperature > 2:
            yield f"{ROLLOUT}.{key}={temperature:g} is over 2, the most that vLLM takes."
    if rollout.name == "sglang" and rollout.repetition_penalty > 2:
        yield f"{ROLLOUT}.repetition_penalty={rollout.repetition_penalty:g} is over 2, the most that SGLang takes."


def _image_conflicts(settings: Settings, stated: Collection[str]) -> Iterator[str]:
    # A launch that spells out all of verl's config names the video column too, and says nothing about its data.
    names_images = settings.data.image_key and "data.image_key" in stated and "data.video_key" not in stated
    if names_images and settings.actor_rollout_ref.rollout.name == "sglang" and not settings.sft.enable:
        yield f"data.image_key is set, and {NO_IMAGES_ON_SGLANG} If the data is all text, leave the key out."


def _reward_model_conflicts(settings: Settings) -> Iterator[str]:
    model = settings.reward.reward_model
    weights = settings.reward.weights
    if model.enable and not model.model_path:
        yield "reward.reward_model.enable is on, so set reward.reward_model.model_path to a sequence classifier."
    if model.enable and weights and "reward_model" not in weights:
        yield "reward.weights leaves out the reward model. Add reward.weights.reward_model=1, or turn the model off."
    if not model.enable and "reward_model" in weights:
        yield "reward.weights.reward_model needs reward.reward_model.enable=true and a model_path."
    selectors = {"filter_groups": settings.algorithm.filter_groups.enable, "curriculum": settings.algorithm.curriculum}
    for name, is_on in selectors.items():
        if is_on and settings.reward.is_from_model_alone:
            yield (
                f"algorithm.{name} uses the reward functions, but the reward comes only from the reward model. "
                "Turn it off, or give accuracy a part in reward.weights."
            )


def _algorithm_conflicts(settings: Settings) -> Iterator[str]:
    algorithm = settings.algorithm
    one_sample = settings.actor_rollout_ref.rollout.n == 1
    if settings.uses_critic and not settings.critic.model.path:
        yield (
            "algorithm.adv_estimator=gae needs a critic. Set critic.model.path; "
            f"to start from the actor's weights, 'critic.model.path=${{{MODEL}.path}}'."
        )
    if settings.uses_critic and settings.critic.enable is False:
        yield "algorithm.adv_estimator=gae needs a critic, and critic.enable is false. Leave that key out."
    if algorithm.use_pf_ppo and not settings.uses_critic:
        yield f"algorithm.use_pf_ppo only works with adv_estimator=gae, but the estimator is {algorithm.adv_estimator}."
    if algorithm.adv_estimator == "gdpo" and not algorithm.gdpo_reward_keys:
        yield "gdpo needs algorithm.gdpo_reward_keys, the names of the numbers in the dict that your reward returns."
    if algorithm.adv_estimator == "gdpo" and len(algorithm.gdpo_reward_weights) not in (
        0,
        len(algorithm.gdpo_reward_keys),
    ):
        yield "algorithm.gdpo_reward_weights needs one number for each of algorithm.gdpo_reward_keys."
    if settings.policy_loss_mode == "dro" and not settings.actor_rollout_ref.actor.policy_loss.dro_beta:
        yield f"The policy loss dro needs {ACTOR}.policy_loss.dro_beta, the weight of its penalty."
    if one_sample and algorithm.adv_estimator == "grpo_passk":
        yield f"grpo_passk compares a prompt's best two samples, and {ROLLOUT}.n is 1. Use 4 to 16."
    if (
        one_sample
        and algorithm.filter_groups.enable
        and algorithm.adv_estimator != "remax"
        and not settings.trainer.plugins
    ):
        yield f"algorithm.filter_groups would drop every group, since {ROLLOUT}.n is 1. Use 4 to 16."
    drawn = settings.data.gen_batch_size
    kept = settings.data.train_batch_size
    if algorithm.filter_groups.enable and drawn and drawn < kept:
        yield f"data.gen_batch_size={drawn} is below data.train_batch_size={kept}. Raise it, or set it to null."
    if algorithm.cut_off.mask and settings.actor_rollout_ref.rollout.ignore_eos:
        yield f"{ROLLOUT}.ignore_eos truncates every response, so algorithm.cut_off.mask leaves nothing to train on."


def _distillation_conflicts(settings: Settings) -> Iterator[str]:
    teachers = settings.distillation.teachers
    loss = settings.distillation.distillation_loss
    keys = [teacher.key for teacher in teachers.values()]
    for name, teacher in settings.distillation.teacher_models.items():
        if teacher.key and not teacher.model_path:
            yield f"{TEACHERS}.{name} has a key but no model. Set its model_path."
    if not teachers:
        yield f"distillation.enabled is on, so set {TEACHERS}.teacher_model.model_path to the teacher."
    elif len(teachers) > MOST_TEACHERS:
        yield f"{TEACHERS} has {len(teachers)} teachers, which is over the limit of {MOST_TEACHERS}."
    elif len(teachers) > 1 and (None in keys or len(set(keys)) < len(keys)):
        yield (
            f"With several teachers, give each a different {TEACHERS}.NAME.key: the value that its rows have in the "
            f"column {settings.distillation.teacher_key}."
        )
    if loss.loss_mode in ("kl", "k1") and not loss.use_policy_gradient:
        yield (
            f"The gradient of distillation.distillation_loss.loss_mode={loss.loss_mode} ignores the teacher. "
            "Set distillation.distillation_loss.use_policy_gradient=true, or use k2, k3 or forward_kl_topk."
        )
    if loss.log_prob_min_clamp is not None and loss.log_prob_min_clamp >= 0:
        yield "distillation.distillation_loss.log_prob_min_clamp bounds log-probs, so it must be below 0."
    algorithm = settings.algorithm
    chooses_by_reward = algorithm.filter_groups.enable or algorithm.redraw.attempts > 1 or algorithm.use_pf_ppo
    if (chooses_by_reward or algorithm.curriculum) and not loss.use_task_rewards:
        yield (
            "algorithm.curriculum, algorithm.filter_groups, algorithm.redraw and algorithm.use_pf_ppo choose samples "
            "by their rewards, but distillation.distillation_loss.use_task_rewards is off. Turn them off too."
        )


def _correction_conflicts(settings: Settings) -> Iterator[str]:
    cap = settings.actor_rollout_ref.actor.tis_imp_ratio_cap
    threshold = settings.algorithm.rollout_correction.rollout_is_threshold
    # verl's config files spell out the default threshold, so only a changed one contradicts the cap.
    if cap > 0 and settings.correction.rollout_is and threshold not in (cap, CorrectionSettings().rollout_is_threshold):
        shown = threshold if isinstance(threshold, str) else f"{threshold:g}"
        yield (
            f"{ACTOR}.tis_imp_ratio_cap={cap:g} and algorithm.rollout_correction.rollout_is_threshold={shown} "
            "both set the largest importance weight. Leave one out."
        )
    correction = settings.correction
    key = "algorithm.rollout_correction.rollout_rs_threshold"
    if correction.rollout_rs and len(correction.rollout_rs_threshold) not in (1, len(correction.rollout_rs)):
        yield f"{key} needs one threshold, or one for each of {', '.join(correction.rollout_rs)}."
    for mode, limit in correction.rejection_tests:
        low, high = bounds_of(limit)
        if low is not None and not mode.endswith("k1"):
            yield f"{key} has the range {limit} for {mode}, which takes a single upper bound."
        if low is None and high < 1 and mode.endswith("k1"):
            yield f"{key} has {limit} for {mode}, which would reject everything. Use a range such as 0.5_2.0."


def _pipeline_conflicts(settings: Settings) -> Iterator[str]:
    pipeline = settings.pipeline
    interval = settings.weight_update_interval
    batch = settings.data.train_batch_size
    if pipeline.lag_bound is not None and interval > pipeline.max_lag + 1:
        yield (
            f"With pipeline.weight_update_interval={interval}, the engines' weights get {interval - 1} steps old, "
            f"which is over pipeline.max_lag={pipeline.max_lag}. Change either."
        )
    if pipeline.max_queued and pipeline.max_queued < batch:
        yield f"pipeline.max_queued={pipeline.max_queued} groups cannot fill a step of data.train_batch_size={batch}."
    if settings.algorithm.redraw.attempts > 1:
        yield (
            "algorithm.redraw samples a step's batch again, but in this mode later batches have already started. "
            "Set algorithm.redraw.attempts=1. algorithm.filter_groups replaces single groups."
        )
