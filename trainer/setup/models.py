"""Finds a run's models, and refuses those that cannot work. Only configs and tokenizers are read."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import cached_file

from rlcore.data.errors import brief
from rlcore.errors import UserError
from rlcore.pretrained import is_vision_language, locate, open_config, open_tokenizer
from rlcore.settings.schema import Settings
from rlcore.settings.schema.roles import CriticSettings, ModelSettings, WeightsSettings
from trainer.export import exported
from workers.roles.hosted import Roles, Teacher

_CRITIC_KEY = "critic.model.path"


def locate_models(settings: Settings) -> tuple[Roles, Any]:
    """The run's models, with paths that mean the same on a worker, and the policy's config. Only configs are read."""
    model = locate(settings.actor_rollout_ref.model)
    config = open_config(model)
    _check_kind(model, config)
    if not settings.sft.enable:  # there, the data's longest sequence counts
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
    return replace(roles, teachers=tuple(_locate_teacher(teacher, settings) for teacher in roles.teachers)), config


@contextmanager
def exporting_checkpoints(roles: Roles, scratch: Path) -> Iterator[Roles]:
    """Yields `roles` with a model folder in the place of each checkpoint. They last as long as the block.

    `scratch` is a folder beside the output, where there is room, and which every node sees.
    """
    try:
        critic = roles.critic and roles.critic.model_copy(update={"model": exported(roles.critic.model, scratch)})
        yield replace(
            roles,
            policy=roles.policy.model_copy(update={"model": exported(roles.policy.model, scratch)}),
            critic=critic,
            teachers=tuple(replace(teacher, model=exported(teacher.model, scratch)) for teacher in roles.teachers),
        )
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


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
    paths |= {teacher.path_key: teacher.model.path for teacher in roles.teachers}
    return {key: path for key, path in paths.items() if path and Path(path).is_absolute()}


def check_critic_vocabulary(critic: CriticSettings, tokenizer: Any) -> None:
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


def own_stop_ids(model: WeightsSettings, config: Any, tokenizer: Any) -> frozenset[int]:
    """Returns the token ids that end a response. Nothing else is read from generation_config.json."""
    stated = getattr(config.get_text_config(decoder=True), "eos_token_id", None)
    with suppress(OSError, json.JSONDecodeError):  # many models have no such file, and transformers skips a bad one
        # Its other settings are not even parsed, so none of them can be in the way.
        file = cached_file(model.path, "generation_config.json")
        own = json.loads(Path(file).read_bytes()).get("eos_token_id")
        stated = stated if own is None else own
    ids = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)


def context_length(config: Any) -> int:
    """The most tokens that a model can read, or 0 if its config states no limit."""
    positions = getattr(config, "max_position_embeddings", None) or 0
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn":  # it stretches the context, and leaves the stated one as it was
        positions = max(positions, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
    return positions


def match_teacher(
    teacher: Teacher, tokenizer: Any, model_stop_ids: frozenset[int], stop_ids: frozenset[int]
) -> Teacher:
    """Refuses a teacher with another vocabulary than the student's `tokenizer`, and notes other stop tokens.

    `model_stop_ids` are the student's own, and `stop_ids` are all that end its answers in this run.
    """
    model = teacher.model
    key = teacher.path_key
    config = open_config(model, key)
    own_tokenizer = open_tokenizer(ModelSettings(path=model.path, trust_remote_code=model.trust_remote_code), key)
    own = own_tokenizer.get_vocab()
    width = config.get_text_config(decoder=True).vocab_size
    for token, number in sorted(tokenizer.get_vocab().items(), key=lambda entry: entry[1]):
        if own.get(token) != number or number >= width:
            there = f"has the id {own[token]}" if own.get(token, number) != number else "is missing"
            raise UserError(
                f"{key}={model.path} has another vocabulary than the student: the token {brief(token)} has the id "
                f"{number} in the student's, and {there} in the teacher's.\nThe teacher must read the student's "
                "tokens, so use a model of the same family. Or generate answers with it, and fine-tune on those."
            )
    own_stops = own_stop_ids(model, config, own_tokenizer)
    if own_stops == model_stop_ids and own_tokenizer.eos_token_id == tokenizer.eos_token_id:
        return teacher
    # A config may name a stop token that its model has no output for.
    known_stops = sorted(stop_ids & {*tokenizer.get_vocab().values()})
    if not known_stops:
        return teacher
    own_known_stops = sorted(number for number in own_stops if 0 <= number < width)
    return replace(teacher, student_stop_ids=tuple(known_stops), own_stop_ids=tuple(own_known_stops))


def _locate_teacher(teacher: Teacher, settings: Settings) -> Teacher:
    model = locate(teacher.model, teacher.path_key)
    config = open_config(model, teacher.path_key)
    _check_kind(model, config, use="be a teacher")
    _check_context(config.get_text_config(decoder=True), settings, "teacher")
    return replace(teacher, model=model)


def _check_kind(model: WeightsSettings, config: Any, use: str = "be trained") -> None:
    if not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or is_vision_language(config) or model.trust_remote_code):
        raise UserError(f"{model.path} is a {config.model_type} model, not a causal language model. Choose another.")
    if getattr(config, "quantization_config", None):
        raise UserError(f"{model.path} is quantised, so it cannot {use}. Use its unquantised version.")


def _check_context(config: Any, settings: Settings, role: str = "model") -> None:
    positions = context_length(config)
    prompt = settings.data.max_prompt_length
    response = settings.longest_response
    if 0 < positions < settings.longest_sequence:
        key = "data.max_response_length" if response == settings.data.max_response_length else "val_kwargs.max_tokens"
        raise UserError(
            f"The {role} has {positions} positions, but data.max_prompt_length + {key} is "
            f"{prompt} + {response}. Lower them, or use a longer-context model."
        )
