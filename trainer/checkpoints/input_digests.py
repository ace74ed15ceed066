"""Digests of all that a run reads, so that a later launch notices a file whose content has changed."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from rlcore.checkpoint import MANIFEST, VISION_TOWER, Identity, describe_file
from rlcore.data.tokenize import ChatTokenizer
from rlcore.pretrained import checkpoint_of
from rlcore.rewards.registered import REWARDS
from rlcore.settings.schema import Settings
from rlcore.user_code import source_files
from rlcore.user_code.code_digest import code_digest
from rlcore.user_code.provided import is_provided
from trainer.checkpoints.resume import ADAPTER, AGENT_FILES, IMAGE_PROCESSOR, PLUGINS, REWARD_FILE, REWARD_FUNCTION
from trainer.setup.preflight import Inputs
from workers.model.loading import fingerprint, open_critic, open_model, tower_fingerprint
from workers.roles.hosted import Roles

_WEIGHT_FILES = (".safetensors", ".bin")
_BLOCKS_PER_FILE = 256
_BLOCK_BYTES = 4096


def identify_inputs(settings: Settings, inputs: Inputs, reward_columns: Collection[str]) -> Identity:
    """Returns digests of the run's data and other inputs. The workers add the models' fingerprints as they load them.

    `reward_columns` are the columns of the data that the reward takes as arguments.
    """
    return Identity(
        training_data=inputs.training.digest,
        validation_data=inputs.validation.digest,
        models={},
        inputs=_other_digests(settings, inputs, reward_columns),
    )


def model_fingerprints(roles: Roles) -> dict[str, str]:
    """The fingerprints that workers would give, for a launch that starts none."""
    actor = open_model(roles.policy.model, with_vision=bool(roles.images))
    fingerprints = {"actor": fingerprint(actor)}
    if roles.images:
        fingerprints[VISION_TOWER] = tower_fingerprint(actor)
    if roles.critic:
        critic, value_layer = open_critic(roles.critic.model)
        critic.set_output_embeddings(value_layer)
        fingerprints["critic"] = fingerprint(critic)
    return fingerprints


def policy_digests(roles: Roles, chat_tokenizer: ChatTokenizer) -> dict[str, str]:
    """Digests of what belongs to the policy beside its weights."""
    tokenizer = chat_tokenizer.tokenizer
    digests = {"the tokenizer or its chat template": _hash_values([tokenizer.get_vocab(), tokenizer.chat_template])}
    if chat_tokenizer.placeholders:
        digests[IMAGE_PROCESSOR] = _hash_values(chat_tokenizer.placeholders.processor.description)
    if adapter := roles.policy.model.lora_adapter_path:
        digests[ADAPTER] = _of_weight_files(Path(adapter))
    return digests


def reward_code_digests(settings: Settings) -> dict[str, str]:
    digests = {}
    path = settings.custom_reward_function.path
    if path and is_provided(path):
        digests[REWARD_FUNCTION] = code_digest(path, with_state=True)
    elif path:
        digests[REWARD_FILE] = _hash_code([path])
    if settings.trainer.plugins:
        digests["the plugins with rewards" if REWARDS else PLUGINS] = _hash_code(settings.trainer.plugins)
    return digests


def model_digest(located: str) -> str:
    """Tells one model from another without loading it. A model on the hub counts by its name."""
    if checkpoint := checkpoint_of(located):
        return describe_file(checkpoint / MANIFEST).sha256
    return _of_weight_files(Path(located)) if Path(located).is_absolute() else located


def _other_digests(settings: Settings, inputs: Inputs, reward_columns: Collection[str]) -> dict[str, str]:
    digests = policy_digests(inputs.roles, inputs.chat_tokenizer) | reward_code_digests(settings)
    if files := inputs.agents.source_files:
        digests[AGENT_FILES] = _hash_files(files)
    rollout = settings.actor_rollout_ref.rollout
    for location in (rollout.multi_turn.function_tool_path, rollout.multi_turn.environment_path, rollout.agent.path):
        if location and is_provided(location):
            digests[f"the code of {location}"] = code_digest(location, with_state=False)
    for column in inputs.agents.columns_read(inputs.training.column_names | inputs.validation.column_names):
        values = [prompts.column_digests.get(column) for prompts in (inputs.training, inputs.validation)]
        digests[f"the agents' column {column!r}"] = _hash_values(values)
    if inputs.graders:
        digests["the rewards that the data sources pick"] = _hash_values(_rows_by_grader(inputs))
    for column in reward_columns:
        values = [prompts.column_digests.get(column) for prompts in (inputs.training, inputs.validation)]
        digests[f"the reward's column {column!r}"] = _hash_values(values)
    reward_model = inputs.roles.reward_model
    if reward_model and Path(str(reward_model.model_path)).is_absolute():  # else it is a name on the hub
        digests["the reward model"] = _of_weight_files(Path(str(reward_model.model_path)))
    for teacher in inputs.roles.teachers:
        digests[f"the {teacher.role.replace('_', ' ', 1)}"] = model_digest(str(teacher.model.path))
    if len(inputs.roles.teachers) > 1:
        column = settings.distillation.teacher_key
        values = [prompts.column_digests.get(column) for prompts in (inputs.training, inputs.validation)]
        digests[f"the teachers' column {column!r}"] = _hash_values(values)
    return digests


def _rows_by_grader(inputs: Inputs) -> Counter[str]:
    """Counts the rows that each built-in reward scores.

    Source names are left out, since renaming a file may change them.
    """
    rows = Counter[str]()
    for source, grader in inputs.graders.items():
        rows[grader] += inputs.training.data_sources[source] + inputs.validation.data_sources[source]
    return rows


def _hash_values(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _hash_code(locations: Iterable[str]) -> str:
    """Hashes the files and the user's modules that they import. File names and line endings are ignored."""
    return _hash_files([file for location in locations for file in source_files(location)])


def _hash_files(files: Iterable[Path]) -> str:
    contents = (file.read_bytes().replace(b"\r\n", b"\n") for file in files)
    return _hash_values(sorted(hashlib.sha256(content).hexdigest() for content in contents))


def _of_weight_files(folder: Path) -> str:
    """Hashes evenly spaced blocks of each weight file, which is quick for a model of any size."""
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.suffix in _WEIGHT_FILES):
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(size // _BLOCKS_PER_FILE, _BLOCK_BYTES)):
                digest.update(os.pread(file.fileno(), _BLOCK_BYTES, offset))
    return digest.hexdigest()
