"""Warnings about settings that are known to make training go wrong."""

import math
import re
from collections.abc import Iterator
from typing import Any

from rlcore.coded_warning import CodedWarning
from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import ACTOR, ROLLOUT
from trainer.plan.sampling import sampling_warnings
from trainer.wording import count, listing

_FEWEST_PROMPTS = 4
_MOST_UPDATES = 16
_MOST_EPOCHS = 2
_USUAL_LEARNING_RATE = 1e-6
_USUAL_PARAMETERS = 1.5e9
_WARNING_FACTOR = 4
_LORA_FACTOR = 50
_SIZE_IN_NAME = re.compile(r"[-_](\d+(?:\.\d+)?)([bm])(?![a-z])", re.IGNORECASE)

# A run counts as long once it reaches any of these.
_LONG_STEPS = 100
_LONG_EPOCHS = 5
_LONG_TOKENS = 10**8


def rough_size(config: Any) -> float | None:
    """Estimates a model's parameter count from its config. For a dense model it is within a factor of two."""
    width = getattr(config, "hidden_size", 0)
    layers = getattr(config, "num_hidden_layers", 0)
    vocabulary = getattr(config, "vocab_size", 0)
    return width * (12 * width * layers + vocabulary) or None


def validation_warnings(settings: Settings) -> Iterator[CodedWarning]:
    """Yields the warnings that also apply to a run that only validates."""
    val_kwargs = settings.actor_rollout_ref.rollout.val_kwargs
    if val_kwargs.n > 1 and val_kwargs.greedy:
        yield CodedWarning(
            "identical_validation_samples",
            f"val_kwargs.n is {val_kwargs.n}, but validation is greedy, so a prompt's answers are all the same. "
            "Set val_kwargs.do_sample=true and a val_kwargs.temperature above 0.",
        )


def schedule_warnings(settings: Settings, steps: int | None) -> Iterator[CodedWarning]:
    """Yields warnings about when the run saves and profiles. `steps` is the run's length, if it is known."""
    trainer = settings.trainer
    saves_during_run = trainer.autosave_minutes or 0 < trainer.save_freq < (steps or math.inf)
    if _is_long(settings, steps) and not saves_during_run:
        yield CodedWarning(
            "no_checkpoints",
            "this long run saves no checkpoint before its end, so a crash or a dead worker loses all progress. "
            "Set trainer.autosave_minutes or trainer.save_freq.",
        )
    if steps and (late := [str(step) for step in trainer.profile_steps if step > steps]):
        yield CodedWarning(
            "profile_step_out_of_range",
            f"trainer.profile_steps has {listing(late)}, but the run ends at step {steps}. "
            "Only steps up to that one are profiled.",
        )


def risk_warnings(settings: Settings, parameters: float | None) -> Iterator[CodedWarning]:
    """Yields a warning for each risky setting. `parameters` is the model's size, if it is known."""
    roles = settings.actor_rollout_ref
    algorithm = settings.algorithm
    batch = settings.data.train_batch_size
    actor = roles.actor
    prompts = min(actor.ppo_mini_batch_size, batch)
    if prompts < _FEWEST_PROMPTS:
        key = "data.train_batch_size" if prompts == batch else f"{ACTOR}.ppo_mini_batch_size"
        yield CodedWarning(
            "few_prompts",
            f"each update uses only {count(prompts, 'prompt')}, so its gradient is noisy. Raise {key} to 8 or more.",
        )
    yield from sampling_warnings(settings)
    yield from _learning_rate_warnings(settings, parameters)
    if algorithm.cut_off.mask and not (settings.reward.overlong_buffer.enable or algorithm.reward_discount < 1):
        yield CodedWarning(
            "no_length_penalty",
            "truncated samples are masked out of the loss and there is no length penalty, so nothing discourages "
            "responses that never end. Set algorithm.cut_off.mask=false, or reward.overlong_buffer.enable=true.",
        )
    updates = math.ceil(batch / actor.ppo_mini_batch_size) * actor.ppo_epochs
    if updates > _MOST_UPDATES or actor.ppo_epochs > _MOST_EPOCHS:
        remedy = f"Lower {ACTOR}.ppo_epochs" if actor.ppo_epochs > 1 else f"Raise {ACTOR}.ppo_mini_batch_size"
        yield CodedWarning(
            "many_updates_per_batch",
            f"each batch is used for {updates} updates, and the later ones train on stale samples. {remedy}.",
        )
    limit = settings.data.max_response_length
    if settings.data.val_files and settings.validation_tokens != limit:
        yield CodedWarning(
            "validation_length_mismatch",
            f"a response may have {settings.validation_tokens:,} tokens in validation and {limit:,} in training, "
            f"so the two rewards are not comparable. Unset {ROLLOUT}.val_kwargs.max_tokens.",
        )
    saves = settings.trainer.save_freq > 0 or settings.trainer.autosave_minutes
    if settings.health.action == "rollback" and not saves:
        yield CodedWarning(
            "rollback_without_checkpoints",
            "with no checkpoints, health.action=rollback can only go back to the start. Set trainer.save_freq.",
        )


def _is_long(settings: Settings, steps: int | None) -> bool:
    if not steps:
        return settings.trainer.total_epochs >= _LONG_EPOCHS
    data = settings.data
    samples = settings.actor_rollout_ref.rollout.n
    return steps >= _LONG_STEPS or steps * data.train_batch_size * samples * data.max_response_length >= _LONG_TOKENS


def _learning_rate_warnings(settings: Settings, parameters: float | None) -> Iterator[CodedWarning]:
    """Warns if the learning rate is far too high for the model's size.

    If `parameters` is unknown, the size is read from the model's name. If the name has none, the warning is only for a
    rate that is too high for any LLM.
    """
    model = settings.actor_rollout_ref.model
    rate = settings.actor_rollout_ref.actor.optim.lr
    if not parameters:
        model_name = (model.path or "").rstrip("/").rpartition("/")[2]
        if match := _SIZE_IN_NAME.search(model_name):
            parameters = float(match[1]) * {"b": 1e9, "m": 1e6}[match[2].lower()]
    usual = _USUAL_LEARNING_RATE * max(_USUAL_PARAMETERS / (parameters or 1e8), 1)
    if model.uses_lora:
        usual *= _LORA_FACTOR
    if rate > _WARNING_FACTOR * usual:
        size = f"about {parameters / 1e6:,.0f} million parameters" if parameters else "100 million parameters or more"
        yield CodedWarning(
            "high_learning_rate",
            f"{ACTOR}.optim.lr={rate:g} is far above {usual:.1g}, the usual rate for a model of {size}. "
            "Such runs often learn and then collapse. Lower it, even if it worked with bfloat16 weights: "
            "weights are float32 here, so the same rate has a larger effect.",
        )
