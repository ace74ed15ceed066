"""The plan of an evaluation or a generation."""

from pathlib import Path

from rlcore.settings.parse import Launch
from trainer.plan.agents import describe_agents
from trainer.plan.algorithm import describe_model
from trainer.plan.describe import Facts, describe_requested_devices, describe_reward, describe_sampling, format_plan
from trainer.plan.engine import describe_context, describe_engine
from trainer.plan.risks import validation_warnings
from trainer.wording import count, listing


def describe_inference_plan(launch: Launch, output: Path, grades: bool, facts: Facts | None = None) -> str:
    """`facts` is None for a dry run."""
    settings = launch.settings
    rollout = settings.actor_rollout_ref.rollout
    data = listing(settings.data.val_files)
    if facts:
        data = f"{count(facts.validation_prompts, 'prompt')} from {data}"
        if facts.dropped or facts.truncated:
            overlong = f"{facts.dropped:,} dropped" if facts.dropped else f"{facts.truncated:,} truncated"
            data += f"; over {settings.data.max_prompt_length} tokens: {overlong}"
    rows = {
        "Model": describe_model(settings.actor_rollout_ref.model),
        "Data": data,
        **describe_agents(rollout, facts.agents if facts else None),
        "Sampling": describe_sampling(settings),
        **({"Reward": describe_reward(settings, facts.graders if facts else {})} if grades else {}),
        "Devices": facts.devices if facts else describe_requested_devices(settings),
        "Engine": describe_engine(rollout, facts.workers_per_node if facts else settings.trainer.n_gpus_per_node),
        **describe_context(settings),
        "Output": str(output),
    }
    return format_plan(
        launch, rows, [*launch.warnings, *validation_warnings(settings), *(facts.warnings if facts else ())]
    )
