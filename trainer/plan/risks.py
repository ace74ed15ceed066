"""The plan's warnings of settings that are known to make runs go wrong."""

import re
from collections.abc import Iterator
from typing import Any

from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import ACTOR, ROLLOUT
from trainer.wording import count

_FEWEST_PROMPTS, _MOST_UPDATES, _MOST_PASSES = 4, 16, 2
_USUAL_RATE, _USUAL_SIZE, _TIMES_THE_USUAL, _LORA_FACTOR = 1e-6, 1.5e9, 4, 50
_SIZE_IN_NAME = re.compile(r"[-_](\d+(?:\.\d+)?)([bm])(?![a-z])", re.IGNORECASE)


def rough_size(config: Any) -> float | None:
    """A language model's parameters, to within a factor of two if it has no experts."""
    width, layers, words = (getattr(config, name, 0) for name in ("hidden_size", "num_hidden_layers", "vocab_size"))
    return width * (12 * width * layers + words) or None


def risk_warnings(settings: Settings, parameters: float | None) -> Iterator[str]:
    roles, algorithm, batch = settings.actor_rollout_ref, settings.algorithm, settings.data.train_batch_size
    actor, rollout = roles.actor, roles.rollout
    if (prompts := min(actor.ppo_mini_batch_size, batch)) < _FEWEST_PROMPTS:
        key = "data.train_batch_size" if prompts == batch else f"{ACTOR}.ppo_mini_batch_size"
        yield f"each update is on {count(prompts, 'prompt')}, so its gradient is noisy. Raise {key} to 8 or more."
    active = {"top_p": rollout.top_p < 1, "top_k": rollout.top_k > 0}
    active["repetition_penalty"] = rollout.repetition_penalty != 1
    if keys := [f"{key}={getattr(rollout, key):g}" for key, is_on in active.items() if is_on]:
        yield (
            f"with {' and '.join(keys)}, training is off-policy: the samples come from another distribution than the "
            f"one that the loss scores, so nothing corrects the tokens that are left out. Unset them under {ROLLOUT}."
        )
    yield from _of_the_learning_rate(settings, parameters)
    if algorithm.cut_off.mask and not (settings.reward.overlong_buffer.enable or algorithm.reward_discount < 1):
        yield (
            "cut-off samples are masked and length costs nothing, so no gradient pushes against runaway answers. "
            "Set algorithm.cut_off.mask=false, or reward.overlong_buffer.enable=true."
        )
    updates = -(-batch // actor.ppo_mini_batch_size) * actor.ppo_epochs
    if updates > _MOST_UPDATES or actor.ppo_epochs > _MOST_PASSES:
        remedy = f"Lower {ACTOR}.ppo_epochs" if actor.ppo_epochs > 1 else f"Raise {ACTOR}.ppo_mini_batch_size"
        yield f"each batch is used for {updates} updates, and the later ones train on stale samples. {remedy}."
    if settings.data.val_files and settings.validation_tokens != (limit := settings.data.max_response_length):
        yield (
            f"validation allows {settings.validation_tokens:,} tokens and training {limit:,}, so the two cut off "
            f"different answers, and their rewards do not compare. Unset {ROLLOUT}.val_kwargs.max_tokens."
        )
    saves = settings.trainer.save_freq > 0 or settings.trainer.autosave_minutes
    if settings.health.action == "rollback" and not saves:
        yield "with no checkpoints, health.action=rollback can only go back to the start. Set trainer.save_freq."


def _of_the_learning_rate(settings: Settings, parameters: float | None) -> Iterator[str]:
    """Without the model, its size is read from its name. With no size there, only a rate that suits no LLM counts."""
    model, rate = settings.actor_rollout_ref.model, settings.actor_rollout_ref.actor.optim.lr
    if not parameters and (named := _SIZE_IN_NAME.search((model.path or "").rstrip("/").rpartition("/")[2])):
        parameters = float(named[1]) * {"b": 1e9, "m": 1e6}[named[2].lower()]
    usual = _USUAL_RATE * max(_USUAL_SIZE / (parameters or 1e8), 1) * (_LORA_FACTOR if model.uses_lora else 1)
    if rate > _TIMES_THE_USUAL * usual:
        size = f"about {parameters / 1e6:,.0f} million parameters" if parameters else "100 million parameters or more"
        yield (
            f"{ACTOR}.optim.lr={rate:g} is far above the {usual:.1g} that suits a model of {size}, and such runs often "
            "learn and then collapse. A rate that was tuned on bfloat16 weights goes further on these float32 ones."
        )
