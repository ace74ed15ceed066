"""Settings that are each valid, and cannot hold together."""

from collections.abc import Iterator

from rlcore.settings.engines import RESERVED_OPTIONS
from rlcore.settings.limits import too_many_samples
from rlcore.settings.names import unknown_names
from rlcore.settings.schema import Settings
from rlcore.settings.schema.algorithm import CorrectionSettings
from rlcore.settings.verl_keys import ACTOR, MODEL, ROLLOUT


def contradictions(settings: Settings) -> Iterator[str]:
    if not settings.trainer.plugins:  # with plugins, the names are checked once those have loaded
        yield from unknown_names(settings)
    yield from _of_lengths(settings)
    yield from _of_the_engine(settings)
    yield from _of_the_reward_model(settings)
    if not settings.trainer.val_only:
        yield from _of_the_algorithm(settings)
        yield from too_many_samples(settings)
        yield from _of_the_correction(settings)
    if settings.streams:
        yield from _of_the_pipeline(settings)


def _of_lengths(settings: Settings) -> Iterator[str]:
    trainer = settings.trainer
    if not (trainer.total_epochs or trainer.total_training_steps or trainer.val_only):
        yield "trainer.total_epochs=0 trains nothing. To validate alone, set trainer.val_only=true."
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        yield "trainer.resume_mode is resume_path, so set trainer.resume_from_path to a global_step_N folder."
    overlong = settings.reward.overlong_buffer
    if overlong.enable and overlong.len > (limit := overlong.max_resp_len or settings.data.max_response_length):
        yield (
            f"reward.overlong_buffer.len={overlong.len} is over the response limit of {limit} tokens, "
            "so every response would be penalised. DAPO uses a fifth of the limit."
        )


def _of_the_engine(settings: Settings) -> Iterator[str]:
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


def _of_the_reward_model(settings: Settings) -> Iterator[str]:
    model, weights = settings.reward.reward_model, settings.reward.weights
    if model.enable and not model.model_path:
        yield "reward.reward_model.enable is on, so set reward.reward_model.model_path to a sequence classifier."
    if model.enable and weights and "reward_model" not in weights:
        yield "reward.weights gives the reward model no part. Add reward.weights.reward_model=1, or turn the model off."
    if not model.enable and "reward_model" in weights:
        yield "reward.weights.reward_model needs reward.reward_model.enable=true and a model_path."
    if model.enable and not settings.reward.function_weights and settings.algorithm.filter_groups.enable:
        yield (
            "algorithm.filter_groups goes by the reward functions, and the reward is the model's alone. "
            "Turn the filter off, or give accuracy a part in reward.weights."
        )


def _of_the_algorithm(settings: Settings) -> Iterator[str]:
    algorithm, alone = settings.algorithm, settings.actor_rollout_ref.rollout.n == 1
    if settings.uses_critic and not settings.critic.model.path:
        yield (
            "algorithm.adv_estimator=gae needs a critic. Set critic.model.path; "
            f"to start from the actor's weights, 'critic.model.path=${{{MODEL}.path}}'."
        )
    if settings.uses_critic and settings.critic.enable is False:
        yield "algorithm.adv_estimator=gae needs a critic, and critic.enable is false. Leave that key out."
    if algorithm.use_pf_ppo and not settings.uses_critic:
        yield f"algorithm.use_pf_ppo works with adv_estimator=gae alone, and that is {algorithm.adv_estimator}."
    if alone and algorithm.adv_estimator == "grpo_passk":
        yield f"grpo_passk compares a prompt's best two samples, and {ROLLOUT}.n is 1. Use 4 to 16."
    if alone and algorithm.filter_groups.enable and algorithm.adv_estimator != "remax" and not settings.trainer.plugins:
        yield f"algorithm.filter_groups would drop every group, since {ROLLOUT}.n is 1. Use 4 to 16."
    drawn, kept = settings.data.gen_batch_size, settings.data.train_batch_size
    if algorithm.filter_groups.enable and drawn and drawn < kept:
        yield f"data.gen_batch_size={drawn} is below data.train_batch_size={kept}. Raise it, or set it to null."
    if algorithm.cut_off.mask and settings.actor_rollout_ref.rollout.ignore_eos:
        yield f"{ROLLOUT}.ignore_eos cuts every response off, so algorithm.cut_off.mask leaves nothing to train on."


def _of_the_correction(settings: Settings) -> Iterator[str]:
    cap = settings.actor_rollout_ref.actor.tis_imp_ratio_cap
    threshold = settings.algorithm.rollout_correction.rollout_is_threshold
    # verl's config files spell out the default threshold, so only a changed one contradicts the cap.
    if cap > 0 and settings.correction.rollout_is and threshold not in (cap, CorrectionSettings().rollout_is_threshold):
        yield (
            f"{ACTOR}.tis_imp_ratio_cap={cap:g} and algorithm.rollout_correction.rollout_is_threshold={threshold:g} "
            "both set the largest importance weight. Leave one out."
        )


def _of_the_pipeline(settings: Settings) -> Iterator[str]:
    pipeline, interval, batch = settings.pipeline, settings.weight_update_interval, settings.data.train_batch_size
    if pipeline.lag_bound is not None and interval > pipeline.max_lag + 1:
        yield (
            f"With pipeline.weight_update_interval={interval}, the engines' weights get {interval - 1} steps old, "
            f"which is over pipeline.max_lag={pipeline.max_lag}. Change either."
        )
    if pipeline.max_queued and pipeline.max_queued < batch:
        yield f"pipeline.max_queued={pipeline.max_queued} groups cannot fill a step of data.train_batch_size={batch}."
    if settings.algorithm.redraw.attempts > 1:
        yield (
            "algorithm.redraw samples a step's batch again, and here later batches are under way by then. "
            "Set algorithm.redraw.attempts=1. algorithm.filter_groups replaces single groups."
        )
