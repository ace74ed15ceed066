"""The plan of a supervised run."""

from collections.abc import Iterator
from dataclasses import dataclass

from rlcore.coded_warning import CodedWarning
from rlcore.paths import absolute
from rlcore.settings.parse import Launch
from rlcore.settings.schema import Settings
from rlcore.sft.examples import Affected, ExampleSet
from trainer.plan.algorithm import describe_model
from trainer.plan.describe import describe_length, describe_requested_devices, describe_saving, format_plan, total_steps
from trainer.plan.images import ImageFacts, describe_images, with_idle_image_keys
from trainer.plan.risks import schedule_warnings
from trainer.wording import count, listing


@dataclass(frozen=True)
class SupervisedFacts:
    """What a real run knows, and a dry run does not."""

    training: ExampleSet
    validation: ExampleSet
    devices: str
    chat_template: str
    unused_template_options: list[str]
    images: ImageFacts | None = None


def describe_supervised_plan(launch: Launch, facts: SupervisedFacts | None = None) -> str:
    settings = launch.settings
    data = settings.data
    rows = {
        "Model": describe_model(settings.actor_rollout_ref.model),
        "Data": _describe_examples(facts.training) if facts else listing(data.train_files) or "not set",
        **describe_images(settings, facts.images if facts else None, trains=True),
        "Each step": f"one update on {count(data.train_batch_size, 'example')}, "
        f"each with up to {settings.sft.max_length:,} tokens",
        "Loss": f"cross-entropy of the answers and their stop tokens, {settings.actor_rollout_ref.actor.loss_agg_mode}",
        "Length": describe_length(settings, len(facts.training) if facts else None),
        "Saving": _describe_saving(settings, facts),
        "Validation": _describe_validation(settings, facts),
        "Devices": facts.devices if facts else describe_requested_devices(settings),
        "Run folder": str(absolute(settings.trainer.default_local_dir)),
    }
    steps = total_steps(settings, len(facts.training)) if facts else settings.trainer.total_training_steps
    warnings = list(launch.warnings)
    if facts or not settings.sft.save_each_epoch:
        warnings += schedule_warnings(settings, steps)
    if facts:
        warnings += _data_warnings(settings, facts)
        launch = with_idle_image_keys(launch, facts.images)
    return format_plan(launch, rows, warnings)


def _describe_saving(settings: Settings, facts: SupervisedFacts | None) -> str:
    if settings.sft.save_each_epoch and not facts:  # a real run has turned this setting into a number of steps
        return f"a checkpoint after each epoch; {describe_saving(settings)}"
    return describe_saving(settings)


def _describe_examples(examples: ExampleSet) -> str:
    text = (
        f"{count(len(examples), 'example')} from {listing(examples.files)}, as {' and '.join(examples.formats)}; "
        f"{examples.trained_tokens:,} of their {examples.tokens:,} tokens count in the loss"
    )
    for affected, what in ((examples.dropped, "dropped"), (examples.truncated, "truncated")):
        if affected.count:
            text += f"; {affected.count:,} over data.max_length {what}"
    return text


def _describe_validation(settings: Settings, facts: SupervisedFacts | None) -> str:
    if not settings.data.val_files:
        return "none, since data.val_files is not set"
    times = ["before training"] if settings.trainer.val_before_train else []
    if settings.sft.validate_each_epoch:
        times.append("after each epoch")
    elif settings.trainer.test_freq > 0:
        times.append(f"every {count(settings.trainer.test_freq, 'step')}")
    data = _describe_examples(facts.validation) if facts else listing(settings.data.val_files)
    text = f"the loss on {data}; runs {listing([*times, 'at the last step'])}"
    if settings.sft.validate_each_epoch or settings.trainer.test_freq > 0:
        return text
    return f"{text}. To validate during training and keep the best model, set trainer.test_freq"


def _data_warnings(settings: Settings, facts: SupervisedFacts) -> Iterator[CodedWarning]:
    def rows(affected: Affected) -> str:
        return f"{count(affected.count, 'row')} (the first is {affected.first})"

    for examples in (facts.training, facts.validation):
        if examples.emptied.count:
            yield CodedWarning(
                "nothing_to_train",
                f"truncation to data.max_length={settings.sft.max_length} leaves no answer token in "
                f"{rows(examples.emptied)}. Such rows are left out. Raise the limit, or set data.truncation=left.",
            )
        if examples.with_unshown_text.count:
            yield CodedWarning(
                "text_not_rendered",
                f"the chat template leaves out an answer's reasoning, or its text beside a tool call, in "
                f"{rows(examples.with_unshown_text)}. That text is not trained on. To train on reasoning, put it in "
                "the message's content.",
            )
        if examples.with_plain_prompt.count and facts.chat_template:
            yield CodedWarning(
                "no_chat_template_applied",
                f"the model's chat template is not applied to {rows(examples.with_plain_prompt)}, whose prompt and "
                "completion are plain text. To apply it, store them as messages, or set data.prompt_key=prompt and "
                "data.response_key=completion.",
            )
        if examples.with_own_system_message.count and settings.data.system_prompt:
            yield CodedWarning(
                "system_prompt_skipped",
                "data.system_prompt is not added to a conversation that has its own system message. "
                f"That applies to {rows(examples.with_own_system_message)}.",
            )
    if both := [file for file in facts.validation.files if file in facts.training.files]:
        yield CodedWarning(
            "validation_overlap",
            f"data.train_files and data.val_files both include {listing(both)}, so val/loss is not held out.",
        )
    if facts.unused_template_options:
        yield CodedWarning(
            "unused_template_kwargs",
            f"data.apply_chat_template_kwargs sets {listing(facts.unused_template_options)}, "
            "which this model's chat template does not read.",
        )
    if settings.sft.enable_thinking_default is not None and "enable_thinking" not in facts.chat_template:
        yield CodedWarning(
            "unused_template_kwargs",
            "data.enable_thinking_default is set, but this model's chat template does not read enable_thinking.",
        )
