"""Refuses what a run cannot do with images, before any weights load."""

from rlcore.data.errors import DataError, brief
from rlcore.data.rows import Row
from rlcore.errors import UserError
from rlcore.images.processor import ImageProcessor
from rlcore.settings.engines import NO_IMAGES_ON_SGLANG
from rlcore.settings.schema import Settings
from rlcore.settings.schema.roles import WeightsSettings
from rlcore.settings.verl_keys import ROLLOUT
from trainer.agents.agents import Agents
from workers.roles.hosted import Roles


def check_row_with_images(row: Row, settings: Settings, agents: Agents) -> None:
    rollout = settings.actor_rollout_ref.rollout
    if rollout.name == "sglang":
        raise DataError(f"{row.place} has an image, and {NO_IMAGES_ON_SGLANG}")
    if rollout.limit_images and len(row.images) > rollout.limit_images:
        raise DataError(
            f"{row.place} has {len(row.images)} images, and {ROLLOUT}.limit_images is {rollout.limit_images}. "
            "Raise the limit, or remove the row."
        )
    if settings.reward.reward_model.enable:
        raise DataError(
            f"{row.place} has an image, and a reward model reads only text, so it would score an answer without "
            "seeing the question.\nTurn reward.reward_model.enable off. A reward function can take the images."
        )
    if not agents.takes_images(row.agent):
        raise DataError(
            f"{row.place} has an image, and verl agent loops such as {brief(row.agent)} work only on text.\n"
            f"Use the built-in tool loop, or an agent of your own in {ROLLOUT}.agent.path."
        )


def check_other_models(roles: Roles, policy: ImageProcessor, trains: bool) -> None:
    """A critic and a teacher read the policy's tokens, so each must make the same placeholders and pixels."""
    assert roles.images
    models: dict[str, WeightsSettings] = {teacher.path_key: teacher.model for teacher in roles.teachers}
    if roles.critic and trains:
        models["critic.model.path"] = roles.critic.model
    for key, model in models.items():
        try:
            own = ImageProcessor(model, roles.images.processor_options, key).description
        except UserError as error:
            raise UserError(f"The data has images, which {key} must read too. {error}") from error
        for name, value in policy.description.items():
            if own.get(name) != value:
                raise UserError(
                    f"The image processor of {key}={model.path} has {name}={own.get(name)}, and the policy's has "
                    f"{value}. Both read the same sequences.\nUse a model of the policy's family, or set that option "
                    "for both in data.mm_processor_kwargs."
                )
