"""Opens the tokenizer and the data, and refuses what cannot work, before any weights load."""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import cached_file

from rlcore.data.errors import DataError
from rlcore.data.files import find_files
from rlcore.data.formats.readers import BUILT_IN
from rlcore.data.prompts import PromptSet
from rlcore.data.rows import Row, require_ground_truth_column
from rlcore.data.tokenize import ChatTokenizer
from rlcore.errors import UserError
from rlcore.paths import absolute
from rlcore.pretrained import locate, open_config, open_tokenizer
from rlcore.rewards.built_in.graders import GRADERS, grader_name
from rlcore.rewards.built_in.verdict import BadGroundTruth
from rlcore.settings.limits import check_validation_size
from rlcore.settings.schema import Settings
from rlcore.settings.schema.data import DataSettings
from rlcore.settings.schema.roles import CriticSettings, ModelSettings, WeightsSettings
from rlcore.tools.runner import UserCodeRunner
from trainer.agents.agents import Agents
from trainer.agents.choice import AgentChooser
from trainer.plan.engine import check_room_to_respond
from trainer.rollout.reward_model import RewardReader
from workers.roles.hosted import Roles

_CRITIC_KEY = "critic.model.path"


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


def open_inputs(settings: Settings, runner: UserCodeRunner) -> Inputs:
    """`runner` will run the user's tools and agents."""
    data = settings.data
    trains = not settings.trainer.val_only
    if trains and not data.train_files:
        raise UserError("Set data.train_files to a data file, or try --config-name quickstart.")
    if not trains and not data.val_files:
        raise UserError("trainer.val_only is on, so set data.val_files to a data file.")
    training_files = find_files(data.train_files if trains else [])
    validation_files = find_files(data.val_files)
    _check_held_out(data, training_files, validation_files)

    roles, config = locate_models(settings)
    model = roles.policy.model
    chat_tokenizer = ChatTokenizer(open_tokenizer(model), data)
    if roles.critic and trains:
        _check_vocabulary(roles.critic, chat_tokenizer.tokenizer)
    reader = RewardReader(roles.reward_model) if roles.reward_model else None

    vocabulary_size = config.get_text_config(decoder=True).vocab_size
    agents = Agents(settings, chat_tokenizer, runner, vocabulary_size)
    load = partial(
        PromptSet,
        chat_tokenizer=chat_tokenizer,
        settings=data,
        check=_reward_check(settings, agents),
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
    check_validation_size(settings, len(validation))
    prompt_sets = (training, validation)
    prompt_lengths = (len(prompts[row].prompt_ids) for prompts in prompt_sets for row in range(len(prompts)))
    check_room_to_respond(settings, prompt_lengths)
    sources = Counter() if settings.custom_reward_function.path else training.data_sources + validation.data_sources
    graders = {source: name for source, _ in sources.most_common() if (name := grader_name(source, settings.reward))}
    if reader:  # a template that refuses these prompts does so before any weights load
        empty_answer = {"role": "assistant", "content": ""}
        reader.encode([[*prompts[0].messages, empty_answer] for prompts in prompt_sets if len(prompts)])
    stop_ids = _stop_ids(model, config, chat_tokenizer.tokenizer)
    uses_template = data.system_prompt or any(prompts.plain_strings < prompts.rows_in_files for prompts in prompt_sets)
    if uses_template and (end_of_turn := chat_tokenizer.end_of_turn_id()) is not None:
        stop_ids |= {end_of_turn}  # a base model's own stop tokens often lack it
    return Inputs(
        roles=roles,
        config=config.get_text_config(decoder=True),
        chat_tokenizer=chat_tokenizer,
        stop_ids=stop_ids,
        training=training,
        validation=validation,
        graders=graders,
        reward_reader=reader,
        agents=agents,
    )


def locate_models(settings: Settings) -> tuple[Roles, Any]:
    """The run's models, with paths that mean the same on a worker, and the policy's config. Only configs are read."""
    model = locate(settings.actor_rollout_ref.model)
    config = open_config(model)
    _check_kind(model, config)
    _check_context(config.get_text_config(decoder=True), settings)
    roles = Roles.of(settings, settings.longest_sequence)
    roles = replace(roles, policy=roles.policy.model_copy(update={"model": model}))
    if roles.critic and not settings.trainer.val_only:
        critic = locate(roles.critic.model, _CRITIC_KEY)
        critic_config = open_config(critic, _CRITIC_KEY)
        _check_kind(critic, critic_config)
        _check_context(critic_config.get_text_config(decoder=True), settings, "critic")
        roles = replace(roles, critic=roles.critic.model_copy(update={"model": critic}))
    if roles.reward_model:
        path = locate(WeightsSettings(path=roles.reward_model.model_path), "reward.reward_model.model_path").path
        roles = replace(roles, reward_model=roles.reward_model.model_copy(update={"model_path": path}))
    return roles, config


def local_models(roles: Roles) -> dict[str, str]:
    """Returns the local model folders that workers must read, by setting key. Models on the hub are left out."""
    paths = {"reward.reward_model.model_path": roles.reward_model and roles.reward_model.model_path}
    for section, model in {
        "actor_rollout_ref": roles.policy.model,
        "critic": roles.critic and roles.critic.model,
    }.items():
        if model:
            paths |= {
                f"{section}.model.path": model.path,
                f"{section}.model.lora_adapter_path": model.lora_adapter_path,
            }
    return {key: path for key, path in paths.items() if path and Path(path).is_absolute()}


def _check_held_out(data: DataSettings, training_files: list[str], validation_files: list[str]) -> None:
    """Refuses a validation file that a folder or glob adds to training too. Naming it in both keys is allowed."""
    if data.train_files == data.val_files:
        return
    named = {str(absolute(name)) for name in data.train_files} & {str(absolute(name)) for name in data.val_files}
    for file in validation_files:
        if file in training_files and file not in named and file not in BUILT_IN:
            raise UserError(
                f"data.train_files and data.val_files both take in {file}, so the run would train on its held-out "
                "data.\nName the files one by one, or narrow the folder or glob."
            )


def _check_vocabulary(critic: CriticSettings, tokenizer: Any) -> None:
    key = _CRITIC_KEY
    model = critic.model
    config = open_config(model, key)
    vocabulary = tokenizer.get_vocab()
    try:
        own = open_tokenizer(ModelSettings(path=model.path, trust_remote_code=model.trust_remote_code), key).get_vocab()
    except UserError:  # a critic's folder need not have a tokenizer
        own = {}
    too_small = config.get_text_config(decoder=True).vocab_size <= max(vocabulary.values())
    if too_small or any(own.get(token, number) != number for token, number in vocabulary.items()):
        raise UserError(
            f"{key}={model.path} has another vocabulary than the actor, whose tokens it must read. "
            "Use a model of the actor's family."
        )


def _size(prompts: PromptSet) -> str:
    chosen = len(prompts) + prompts.dropped
    limited = f", of the {chosen} that max_samples takes" if chosen < prompts.rows_in_files else ""
    dropped = f", after {prompts.dropped} over data.max_prompt_length were dropped" if prompts.dropped else ""
    return f"{len(prompts)} rows{limited}{dropped}"


def _reward_check(settings: Settings, agents: Agents) -> Callable[[Row], None]:
    """Returns a function that refuses a row that no built-in reward could score."""
    if settings.custom_reward_function.path:
        return lambda _: None
    name_of = cache(partial(grader_name, settings=settings.reward))
    model_scores_alone = settings.reward.reward_model.enable and not settings.reward.function_weights

    def check(row: Row) -> None:
        name = name_of(row.data_source)
        if agents.may_score(row.agent) and not agents.has_reward_function(row.data_source, row.ground_truth):
            return
        if not name and settings.reward.needs_accuracy:
            raise DataError(
                f"{row.place}: the data source {row.data_source[:200]!r} has no reward of its own.\n"
                "Set reward.default to math, gsm8k, countdown, code or exact, or set custom_reward_function.path."
            )
        if name not in GRADERS:
            return
        if row.ground_truth is None and model_scores_alone:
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


def _check_kind(model: WeightsSettings, config: Any) -> None:
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not model.trust_remote_code:
        raise UserError(f"{model.path} is a {config.model_type} model, not a causal language model. Choose another.")
    if getattr(config, "quantization_config", None):
        raise UserError(f"{model.path} is quantised, so it cannot be trained. Use its unquantised version.")


def _check_context(config: Any, settings: Settings, role: str = "model") -> None:
    positions = getattr(config, "max_position_embeddings", None) or 0
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn":  # it stretches the context, and leaves the stated one as it was
        positions = max(positions, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
    prompt = settings.data.max_prompt_length
    response = settings.longest_response
    if 0 < positions < settings.longest_sequence:
        key = "data.max_response_length" if response == settings.data.max_response_length else "val_kwargs.max_tokens"
        raise UserError(
            f"The {role} has {positions} positions, but data.max_prompt_length + {key} is "
            f"{prompt} + {response}. Lower them, or use a longer-context model."
        )


def _stop_ids(model: ModelSettings, config: Any, tokenizer: Any) -> frozenset[int]:
    """Returns the token ids that end a response. Nothing else is read from generation_config.json."""
    stated = getattr(config.get_text_config(decoder=True), "eos_token_id", None)
    with suppress(OSError, json.JSONDecodeError):  # many models have no such file, and transformers skips a bad one
        # Its other settings are not even parsed, so none of them can be in the way.
        file = cached_file(model.path, "generation_config.json")
        own = json.loads(Path(file).read_bytes()).get("eos_token_id")
        stated = stated if own is None else own
    ids = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)
