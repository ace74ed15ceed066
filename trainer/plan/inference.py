"""The plan of an evaluation or a generation."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rlcore.settings.parse import Launch
from trainer.plan.agents import describe_agents
from trainer.plan.algorithm import describe_model
from trainer.plan.describe import Facts, describe_requested_devices, describe_reward, describe_sampling, format_plan
from trainer.plan.engine import describe_context, describe_engine
from trainer.plan.images import describe_images, with_idle_image_keys
from trainer.plan.risks import validation_warnings
from trainer.wording import count, listing


@dataclass(frozen=True)
class InferenceLaunch(Launch):
    """The launch of an evaluation or a generation. `notes` has the rows of its plan that are not in the settings."""

    notes: Mapping[str, str]


def describe_inference_plan(launch: InferenceLaunch, output: Path, grades: bool, facts: Facts | None = None) -> str:
    """`facts` is None for a dry run."""
    settings = launch.settings
    if not settings.actor_rollout_ref.model.path:
        return describe_regrading_plan(launch, output, graders={})
    rollout = settings.actor_rollout_ref.rollout
    data = listing(settings.data.val_files)
    if facts:
        launch = with_idle_image_keys(launch, facts.images)
        data = f"{count(facts.validation_prompts, 'prompt')} from {data}"
        if facts.dropped or facts.truncated:
            overlong = f"{facts.dropped:,} dropped" if facts.dropped else f"{facts.truncated:,} truncated"
            data += f"; over {settings.data.max_prompt_length} tokens: {overlong}"
    rows = {
        "Model": describe_model(settings.actor_rollout_ref.model),
        "Data": data,
        **describe_images(settings, facts.images if facts else None, trains=False),
        **describe_agents(rollout, facts.agents if facts else None),
        "Sampling": describe_sampling(settings),
        **({"Reward": describe_reward(settings, facts.graders if facts else {})} if grades else {}),
        "Devices": facts.devices if facts else describe_requested_devices(settings),
        "Engine": describe_engine(rollout, facts.workers_per_node if facts else settings.trainer.n_gpus_per_node),
        **describe_context(settings),
        **launch.notes,
        "Output": str(output),
    }
    return format_plan(
        launch, rows, [*launch.warnings, *validation_warnings(settings), *(facts.warnings if facts else ())]
    )


def describe_regrading_plan(launch: InferenceLaunch, output: Path, graders: dict[str, str]) -> str:
    """`graders` has each data source's built-in reward, as far as that is known."""
    rows = {**launch.notes, "Reward": describe_reward(launch.settings, graders), "Output": str(output)}
    return format_plan(launch, rows, launch.warnings)
