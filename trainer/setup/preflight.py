"""Opens the tokenizer and the data, and refuses what cannot work, before any weights load."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from rlcore.data.errors import DataError, brief
from rlcore.data.files import find_files
from rlcore.data.prompts import PromptSet
from rlcore.data.rows import Row, require_ground_truth_column
from rlcore.data.tokenize import ChatTokenizer
from rlcore.errors import UserError
from rlcore.images.placeholders import image_use
from rlcore.paths import absolute
from rlcore.pretrained import open_tokenizer
from rlcore.rewards.built_in.graders import GRADERS, grader_name
from rlcore.rewards.built_in.verdict import BadGroundTruth
from rlcore.settings.limits import check_validation_size
from rlcore.settings.schema import Settings
from rlcore.settings.schema.data import DataSettings
from rlcore.tools.runner import UserCodeRunner
from trainer.agents.agents import Agents
from trainer.agents.choice import AgentChooser
from trainer.plan.engine import check_room_to_respond
from trainer.rollout.reward_model import RewardReader
from trainer.setup.images import check_other_models, check_row_with_images
from trainer.setup.models import check_critic_vocabulary, locate_models, match_teacher, own_stop_ids
from trainer.update.teachers import teacher_key_of
from workers.roles.hosted import Roles


@dataclass(frozen=True)
class Inputs:
    roles: Roles  # with paths that mean the same on a worker
    config: Any  # the language model's
    chat_tokenizer: ChatTokenizer
    stop_ids: frozenset[int]
    training: PromptSet
    validation: PromptSet
    graders: dict[str, str]  # each data source's built-in reward; empty if the user's function scores every row
    reward_reader: RewardReader | None
    agents: Agents


def open_inputs(settings: Settings, runner: UserCodeRunner, grades: bool = True) -> Inputs:
    """`runner` will run the user's tools and agents. Without `grades`, no row needs a reward."""
    data = settings.data
    trains = not settings.trainer.val_only
    if trains and not data.train_files:
        raise UserError("Set data.train_files to a data file, or try --config-name quickstart.")
    if not trains and not data.val_files:
        raise UserError("trainer.val_only is on, so set data.val_files to a data file.")
    training_files, validation_files = find_data(data, trains)

    roles, config = locate_models(settings)
    model = roles.policy.model
    chat_tokenizer = ChatTokenizer(open_tokenizer(model), data, model)
    if roles.critic and trains:
        check_critic_vocabulary(roles.critic, chat_tokenizer.tokenizer)
    reader = RewardReader(roles.reward_model) if roles.reward_model else None

    vocabulary_size = config.get_text_config(decoder=True).vocab_size
    agents = Agents(settings, chat_tokenizer, runner, vocabulary_size)
    check_reward = reward_check(settings, agents)

    def check(row: Row) -> None:
        if row.images:
            check_row_with_images(row, settings, agents)
        if grades:
            check_reward(row)
        if len(roles.teachers) > 1:
            _check_teacher_key(row, settings)

    load = partial(
        PromptSet,
        chat_tokenizer=chat_tokenizer,
        settings=data,
        check=check,
        seed=settings.data_seed,
        choose_agent=AgentChooser(agents, settings, [*validation_files, *training_files]),
    )
    validation = load(validation_files, max_samples=data.val_max_samples)  # first, since it is the smaller
    if data.val_files and not len(validation):
        raise UserError(f"The validation data has {_size(validation)}. Add rows, or unset data.val_files.")
    training = load(training_files, max_samples=data.train_max_samples)
    if trains and len(training) < data.train_batch_size:
        raise UserError(
            f"data.train_batch_size is {data.train_batch_size}, but the training data has {_size(training)}.\n"
            "Lower the batch size, or add rows."
        )
    if grades:  # the metrics need all the grades at once
        check_validation_size(settings, len(validation))
    prompt_sets = (training, validation)
    if placeholders := chat_tokenizer.placeholders:
        for prompts in prompt_sets:
            prompts.refuse_stray_placeholders(placeholders)
        use = image_use(data.mm_processor_kwargs, training.image_counts, validation.image_counts)
        roles = replace(roles, images=use)
        check_other_models(roles, placeholders.processor, trains)
    prompt_lengths = (len(prompts[row].prompt_ids) for prompts in prompt_sets for row in range(len(prompts)))
    check_room_to_respond(settings, prompt_lengths)
    graders = choose_graders(settings, training.data_sources + validation.data_sources) if grades else {}
    if reader:  # a template that refuses these prompts does so before any weights load
        empty_answer = {"role": "assistant", "content": ""}
        reader.encode([[*prompts[0].messages, empty_answer] for prompts in prompt_sets if len(prompts)])
    model_stop_ids = own_stop_ids(model, config, chat_tokenizer.tokenizer)
    stop_ids = model_stop_ids
    uses_template = data.system_prompt or any(prompts.plain_strings < prompts.rows_in_files for prompts in prompt_sets)
    if uses_template and (end_of_turn := chat_tokenizer.end_of_turn_id()) is not None:
        stop_ids |= {end_of_turn}  # a base model's own stop tokens often lack it
    teachers = [
        match_teacher(teacher, chat_tokenizer.tokenizer, model_stop_ids, stop_ids) for teacher in roles.teachers
    ]
    return Inputs(
        roles=replace(roles, teachers=tuple(teachers)),
        config=config.get_text_config(decoder=True),
        chat_tokenizer=chat_tokenizer,
        stop_ids=stop_ids,
        training=training,
        validation=validation,
        graders=graders,
        reward_reader=reader,
        agents=agents,
    )


def find_data(data: DataSettings, trains: bool) -> tuple[list[str], list[str]]:
    """Returns the training files and the validation files."""
    training_files = find_files(data.train_files if trains else [])
    validation_files = find_files(data.val_files, held_out=True)
    _check_held_out(data, training_files, validation_files)
    return training_files, validation_files


def choose_graders(settings: Settings, sources: Counter[str]) -> dict[str, str]:
    """Each data source's built-in reward, the most common source first. It is empty beside a user's function."""
    if settings.custom_reward_function.path:
        return {}
    return {source: name for source, _ in sources.most_common() if (name := grader_name(source, settings.reward))}


def _check_teacher_key(row: Row, settings: Settings) -> None:
    column = settings.distillation.teacher_key
    keys = [str(teacher.key) for teacher in settings.distillation.teachers.values()]
    value = teacher_key_of(column, row.data_source, row.columns)
    if value not in keys:
        raise DataError(
            f"{row.place}: {column} is {brief(value)}, and no teacher has that key. Their keys are {', '.join(keys)}.\n"
            "Add a teacher under distillation.teacher_models, or correct the row or distillation.teacher_key."
        )


def _check_held_out(data: DataSettings, training_files: list[str], validation_files: list[str]) -> None:
    """Refuses a validation file that a folder or glob adds to training too. Naming it in both keys is allowed."""
    if data.train_files == data.val_files:
        return
    named = {str(absolute(name)) for name in data.train_files} & {str(absolute(name)) for name in data.val_files}
    for file in validation_files:
        if file in training_files and file not in named and Path(file).is_absolute():
            raise UserError(
                f"data.train_files and data.val_files both take in {file}, so the run would train on its held-out "
                "data.\nName the files one by one, or narrow the folder or glob."
            )


def _size(prompts: PromptSet) -> str:
    chosen = len(prompts) + prompts.dropped
    limited = f", of the {chosen} that max_samples takes" if chosen < prompts.rows_in_files else ""
    dropped = f", after {prompts.dropped} over data.max_prompt_length were dropped" if prompts.dropped else ""
    return f"{len(prompts)} rows{limited}{dropped}"


def reward_check(settings: Settings, agents: Agents | None = None) -> Callable[[Row], None]:
    """Returns a function that refuses a row that no built-in reward could score."""
    if settings.custom_reward_function.path:
        return lambda _: None
    name_of = cache(partial(grader_name, settings=settings.reward))
    model_scores_alone = settings.reward.reward_model.enable and not settings.reward.function_weights

    def check(row: Row) -> None:
        name = name_of(row.data_source)
        if agents and agents.may_score(row.agent) and not agents.has_reward_function(row.data_source, row.ground_truth):
            return
        if not name and settings.reward.needs_accuracy:
            raise DataError(
                f"{row.place}: the data source {row.data_source[:200]!r} has no reward of its own.\n"
                "Set reward.default to math, gsm8k, countdown, code or exact, or set custom_reward_function.path."
            )
        if name not in GRADERS:
            return
        if row.ground_truth is None and (model_scores_alone or not settings.reward.required):
            return
        require_ground_truth_column(row, name)
        try:
            GRADERS[name].check(row.ground_truth)
        except BadGroundTruth as error:
            raise DataError(
                f"{row.place}: {error}, as the {name} reward of the data source {row.data_source[:200]!r} needs.\n"
                "Correct the row, or give it another data source or reward."
            ) from None

    return check
