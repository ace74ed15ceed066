"""Gathers what a real run adds to its plan, from its data files and its cluster."""

from collections.abc import Iterator

from rlcore.settings.schema import Settings
from rlcore.settings.schema.reward import OutcomeSettings
from trainer.checkpoints.run_layout import run_path
from trainer.plan.describe import Facts, describe_devices
from trainer.plan.engine import version_warnings
from trainer.plan.risks import rough_size
from trainer.setup.preflight import Inputs
from trainer.wording import count, listing
from workers.cluster.devices import Devices


def gather_facts(settings: Settings, inputs: Inputs, devices: Devices) -> Facts:
    training = inputs.training
    validation = inputs.validation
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
        warnings=[
            *_prompt_warnings(settings, inputs),
            *_reward_warnings(settings, inputs),
            *version_warnings(settings.actor_rollout_ref.rollout),
        ],
    )


def _prompt_warnings(settings: Settings, inputs: Inputs) -> Iterator[str]:
    data = settings.data
    training = inputs.training
    validation = inputs.validation
    if both := [file for file in validation.files if file in training.files]:
        yield f"{listing(both)} is in both data.train_files and data.val_files, so it is not held out."
    strings = training.plain_strings + validation.plain_strings
    if strings and inputs.chat_tokenizer.tokenizer.chat_template and not data.system_prompt:
        yield (
            f"{count(strings, 'prompt')} stored as a plain string will go to the model as it is, "
            "without its chat template. For the template, store a list of messages or set data.system_prompt."
        )
    with_system = training.own_system_prompts + validation.own_system_prompts
    if data.system_prompt and with_system:
        yield f"data.system_prompt is left out of {count(with_system, 'prompt')} with a system message already."
    if unused := inputs.chat_tokenizer.unused_template_options():
        yield f"this model's chat template does not read {listing(unused)} of data.apply_chat_template_kwargs."
    steps = settings.trainer.total_training_steps or 0
    per_epoch = len(training) // data.train_batch_size
    if 0 < settings.trainer.total_epochs * per_epoch < steps:
        yield (
            f"trainer.total_training_steps={steps} overrides total_epochs={settings.trainer.total_epochs}, "
            f"where verl would stop after {count(settings.trainer.total_epochs * per_epoch, 'step')}."
        )


def _reward_warnings(settings: Settings, inputs: Inputs) -> Iterator[str]:
    without = inputs.training.rows_without_ground_truth + inputs.validation.rows_without_ground_truth
    if without and settings.custom_reward_function.path:
        yield f"there is no ground truth in {count(without, 'row')}, so the reward function gets None for it."
    if settings.reward.outcomes != OutcomeSettings():
        return
    if sources := [source for source, name in inputs.graders.items() if name == "math_dapo"]:
        yield (
            f"a wrong answer to {listing(sources)} scores 0 here and -1 in verl, so the curves differ. "
            "For -1, set wrong, no_answer and unparsable under reward.outcomes.finished."
        )
    if "countdown" in inputs.graders.values():
        yield (
            "a wrong Countdown answer scores 0 here and 0.1 in TinyZero. "
            "For 0.1, set wrong and unparsable under reward.outcomes.finished."
        )
