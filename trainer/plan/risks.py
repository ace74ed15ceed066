"""Warnings about settings that are known to make training go wrong."""

import math
import re
from collections.abc import Iterator
from typing import Any

from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import ACTOR, ROLLOUT
from trainer.wording import count

_FEWEST_PROMPTS = 4
_MOST_UPDATES = 16
_MOST_EPOCHS = 2
_USUAL_LEARNING_RATE = 1e-6
_USUAL_PARAMETERS = 1.5e9
_WARNING_FACTOR = 4
_LORA_FACTOR = 50
_SIZE_IN_NAME = re.compile(r"[-_](\d+(?:\.\d+)?)([bm])(?![a-z])", re.IGNORECASE)


def rough_size(config: Any) -> float | None:
    """Estimates a model's parameter count from its config. For a dense model it is within a factor of two."""
    width = getattr(config, "hidden_size", 0)
    layers = getattr(config, "num_hidden_layers", 0)
    vocabulary = getattr(config, "vocab_size", 0)
    return width * (12 * width * layers + vocabulary) or None


def risk_warnings(settings: Settings, parameters: float | None) -> Iterator[str]:
    """Yields a warning for each risky setting. `parameters` is the model's size, if it is known."""
    roles = settings.actor_rollout_ref
    algorithm = settings.algorithm
    batch = settings.data.train_batch_size
    actor = roles.actor
    rollout = roles.rollout
    prompts = min(actor.ppo_mini_batch_size, batch)
    if prompts < _FEWEST_PROMPTS:
        key = "data.train_batch_size" if prompts == batch else f"{ACTOR}.ppo_mini_batch_size"
        yield f"each update is on {count(prompts, 'prompt')}, so its gradient is noisy. Raise {key} to 8 or more."
    active = {"top_p": rollout.top_p < 1, "top_k": rollout.top_k > 0}
    active["repetition_penalty"] = rollout.repetition_penalty != 1
    if keys := [f"{key}={getattr(rollout, key):g}" for key, is_on in active.items() if is_on]:
        yield (
            f"with {' and '.join(keys)}, training is off-policy: the samples come from another distribution than the "
            f"one that the loss scores, so nothing corrects the tokens that are left out. Unset them under {ROLLOUT}."
        )
    yield from _learning_rate_warnings(settings, parameters)
    if algorithm.cut_off.mask and not (settings.reward.overlong_buffer.enable or algorithm.reward_discount < 1):
        yield (
            "truncated samples are masked and there is no length penalty, so nothing discourages runaway answers. "
            "Set algorithm.cut_off.mask=false, or reward.overlong_buffer.enable=true."
        )
    updates = math.ceil(batch / actor.ppo_mini_batch_size) * actor.ppo_epochs
    if updates > _MOST_UPDATES or actor.ppo_epochs > _MOST_EPOCHS:
        remedy = f"Lower {ACTOR}.ppo_epochs" if actor.ppo_epochs > 1 else f"Raise {ACTOR}.ppo_mini_batch_size"
        yield f"each batch is used for {updates} updates, and the later ones train on stale samples. {remedy}."
    limit = settings.data.max_response_length
    if settings.data.val_files and settings.validation_tokens != limit:
        yield (
            f"validation allows {settings.validation_tokens:,} tokens and training {limit:,}, so they truncate "
            f"different answers, and their rewards are not comparable. Unset {ROLLOUT}.val_kwargs.max_tokens."
        )
    saves = settings.trainer.save_freq > 0 or settings.trainer.autosave_minutes
    if settings.health.action == "rollback" and not saves:
        yield "with no checkpoints, health.action=rollback can only go back to the start. Set trainer.save_freq."


def _learning_rate_warnings(settings: Settings, parameters: float | None) -> Iterator[str]:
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
        yield (
            f"{ACTOR}.optim.lr={rate:g} is far above the {usual:.1g} that suits a model of {size}, and such runs often "
            "learn and then collapse. A rate tuned on bfloat16 weights has a larger effect on these float32 ones."
        )
