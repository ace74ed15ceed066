"""Gathers what a real run adds to its plan, from its data files and its cluster."""

from collections.abc import Iterator

from rlcore.coded_warning import CodedWarning
from rlcore.settings.schema import Settings
from rlcore.settings.schema.reward import OutcomeSettings
from trainer.checkpoints.run_layout import run_path
from trainer.plan.agents import AgentFacts, agent_warnings
from trainer.plan.describe import Facts, describe_devices
from trainer.plan.engine import version_warnings
from trainer.plan.risks import rough_size
from trainer.setup.preflight import Inputs
from trainer.wording import count, listing
from workers.cluster.devices import Devices


def gather_facts(settings: Settings, inputs: Inputs, devices: Devices, reads_ground_truth: bool = True) -> Facts:
    """`reads_ground_truth` says whether the user's reward function takes one."""
    training = inputs.training
    validation = inputs.validation
    agents = inputs.agents
    agent_facts = AgentFacts(
        rows=training.agents + validation.agents,
        tools=agents.toolbox.names,
        call_format=agents.chat_format.name if agents.toolbox else None,
    )
    return Facts(
        training_prompts=len(training),
        validation_prompts=len(validation),
        dropped=training.dropped + validation.dropped,
        truncated=training.truncated + validation.truncated,
        devices=describe_devices(devices.kind, devices.nodes, devices.per_node),
        workers_per_node=devices.per_node,
        folder=run_path(settings.trainer),
        files=training.files,
        graders=inputs.graders,
        parameters=rough_size(inputs.config),
        agents=agent_facts,
        images=(training.image_counts, validation.image_counts) if inputs.roles.images else None,
        warnings=[
            *agent_warnings(settings.actor_rollout_ref.rollout, agent_facts),
            *_prompt_warnings(settings, inputs),
            *_reward_warnings(settings, inputs, reads_ground_truth),
            *version_warnings(settings.actor_rollout_ref.rollout),
        ],
    )


def _prompt_warnings(settings: Settings, inputs: Inputs) -> Iterator[CodedWarning]:
    data = settings.data
    training = inputs.training
    validation = inputs.validation
    if both := [file for file in validation.files if file in training.files]:
        yield CodedWarning(
            "validation_overlap",
            f"data.train_files and data.val_files both include {listing(both)}, "
            "so the model is validated on prompts that it trains on.",
        )
    strings = training.plain_strings + validation.plain_strings
    if strings and inputs.chat_tokenizer.tokenizer.chat_template and not data.system_prompt:
        yield CodedWarning(
            "no_chat_template_applied",
            f"the model's chat template is not applied to {count(strings, 'prompt')} stored as plain text. "
            "To apply it, store each prompt as a list of messages, or set data.system_prompt.",
        )
    if place := training.first_empty_slot or validation.first_empty_slot:  # with images, it is an error
        yield CodedWarning(
            "image_tag_without_image",
            f"the prompt of {place} has <image>, and no row has an image, so the model reads it as text. "
            "If the images are in a column, set data.image_key to its name.",
        )
    with_system = training.own_system_prompts + validation.own_system_prompts
    if data.system_prompt and with_system:
        yield CodedWarning(
            "system_prompt_skipped",
            "data.system_prompt is not added to a prompt that has its own system message. "
            f"That applies to {count(with_system, 'prompt')}.",
        )
    if unused := inputs.chat_tokenizer.unused_template_options():
        yield CodedWarning(
            "unused_template_kwargs",
            f"data.apply_chat_template_kwargs sets {listing(unused)}, which this model's chat template does not read.",
        )
    steps = settings.trainer.total_training_steps or 0
    epochs = settings.trainer.total_epochs
    steps_in_epochs = epochs * (len(training) // data.train_batch_size)
    if 0 < steps_in_epochs < steps:
        yield CodedWarning(
            "steps_exceed_epochs",
            f"the run takes all of trainer.total_training_steps={steps}. "
            f"verl would stop after {count(steps_in_epochs, 'step')}, at the end of trainer.total_epochs={epochs}.",
        )


def _reward_warnings(settings: Settings, inputs: Inputs, reads_ground_truth: bool) -> Iterator[CodedWarning]:
    without = inputs.training.rows_without_ground_truth + inputs.validation.rows_without_ground_truth
    if without and reads_ground_truth and settings.custom_reward_function.path:
        yield CodedWarning(
            "missing_ground_truth",
            f"there is no ground truth in {count(without, 'row')}, so the reward function gets None for it.",
        )
    if settings.reward.outcomes != OutcomeSettings():
        return
    if sources := [source for source, name in inputs.graders.items() if name == "math_dapo"]:
        yield CodedWarning(
            "dapo_reward_scale",
            f"a wrong answer to {listing(sources)} scores 0 here and -1 in verl, so the reward curves will differ. "
            "To match verl, set wrong, no_answer and unparsable to -1 under reward.outcomes.finished.",
        )
    if "countdown" in inputs.graders.values():
        yield CodedWarning(
            "countdown_reward_scale",
            "a wrong Countdown answer scores 0 here and 0.1 in TinyZero. "
            "To match TinyZero, set wrong and unparsable to 0.1 under reward.outcomes.finished.",
        )
