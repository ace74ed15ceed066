"""What the plan says about images. Only the data tells whether a run has any."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from rlcore.images.placeholders import ImageCounts
from rlcore.settings.parse import Launch
from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import ACTOR, ROLLOUT
from trainer.wording import count

ImageFacts = tuple[ImageCounts, ImageCounts]  # of the training data and of the validation data
AnyLaunch = TypeVar("AnyLaunch", bound=Launch)
_FREEZE_KEY = f"{ACTOR}.freeze_vision_tower"


def describe_images(settings: Settings, facts: ImageFacts | None, trains: bool) -> dict[str, str]:
    """The plan's row, which a run on text does not have."""
    if facts is None:
        return {}
    training, validation = facts
    images = training.images + validation.images
    parts = [f"{images:,} in {count(training.rows + validation.rows, 'row')}"]
    if images:
        mean = (training.tokens + validation.tokens) / images
        parts.append(f"{mean:,.0f} tokens each on average, and at most {max(each.most_tokens for each in facts):,}")
    if trains:
        reason = _why_tower_is_fixed(settings, training)
        roles = settings.actor_rollout_ref
        is_frozen = reason or roles.actor.freeze_vision_tower or roles.model.uses_lora
        parts.append(
            f"the vision tower is {'frozen' if is_frozen else 'trained'}{f', since {reason}' if reason else ''}"
        )
    return {"Images": "; ".join(parts)}


def with_idle_image_keys(launch: AnyLaunch, facts: ImageFacts | None) -> AnyLaunch:
    """Adds the keys that have no effect on the data that the run has read."""
    settings = launch.settings
    freezes = settings.actor_rollout_ref.actor.freeze_vision_tower
    reason = _why_tower_is_fixed(settings, facts[0]) if facts else "the data has no images"
    values: Iterable[tuple[str, object]] = [(_FREEZE_KEY, freezes and reason)]
    if facts is None:
        values = [
            *values,
            ("data.image_key", settings.data.image_key not in (None, "images")),  # it may be misspelt
            ("data.mm_processor_kwargs", settings.data.mm_processor_kwargs),
            ("data.image_patch_size", settings.data.image_patch_size),
            (f"{ROLLOUT}.limit_images", settings.actor_rollout_ref.rollout.limit_images),
        ]
    return replace(launch, no_effect={key: reason for key, is_set in values if is_set} | launch.no_effect)


def _why_tower_is_fixed(settings: Settings, training: ImageCounts) -> str:
    """Why the vision tower is not trained whatever `freeze_vision_tower` says, or "" if that key decides."""
    if not training.rows:
        return "the training data has no images"
    has_full_critic = settings.uses_critic and not settings.critic.model.uses_lora
    return "LoRA adapts only the decoder" if settings.actor_rollout_ref.model.uses_lora and not has_full_critic else ""
