"""The settings that an evaluation or a generation takes over from the run that trained its model."""

import glob
import shlex
from collections.abc import Mapping
from functools import reduce
from importlib.util import find_spec
from operator import getitem
from pathlib import Path
from typing import Any

from rlcore.checkpoint import Checkpoint, is_ours, is_run_folder
from rlcore.errors import UserError, first_line
from rlcore.paths import absolute
from rlcore.settings.keys import schema_fields
from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import MODEL, ROLLOUT
from rlcore.user_code.provided import is_provided
from trainer.checkpoints.run_layout import launch_directory, stored_settings

_VALIDATION = f"{ROLLOUT}.val_kwargs"
_REWARD_FILE = "custom_reward_function.path"
# Each is a key, or the start of several. The first decide what the model is given, and where its answer ends.
_PROMPTING = (
    *(f"data.{name}" for name in ("system_prompt", "apply_chat_template_kwargs", "max_prompt_length")),
    *("data.max_response_length", f"{_VALIDATION}.max_tokens", "data.prompt_key"),
    *("data.image_key", "data.mm_processor_kwargs"),
    *(f"{MODEL}.{name}" for name in ("custom_chat_template", "fp32_output_layer")),
    *(f"{ROLLOUT}.{name}" for name in ("dtype", "stop", "max_model_len", "ignore_eos", "multi_turn.", "agent.")),
)
_GRADING = (
    *("custom_reward_function.", "reward.", "trainer.plugins", "trainer.seed", f"{ROLLOUT}.seed", f"{_VALIDATION}."),
    *(f"data.{name}" for name in ("reward_fn_key", "filter_overlong_prompts", "truncation")),
    f"{ROLLOUT}.name",
)
_CHOICE_OF_ROWS = ("data.val_files", "data.val_max_samples", "data.shuffle", "data.seed")
_OF_REWARD_FILE = ("custom_reward_function.", "reward.weights", "reward.reward_manager.", "reward.reward_kwargs")
_LENGTH_LIMITS = (f"{_VALIDATION}.max_tokens", f"{ROLLOUT}.max_model_len")  # they beat data.max_response_length
_OF_TRAINING = ("reward.overlong_buffer.", "reward.required", "reward.num_workers")
CODE_FILES = (
    *(_REWARD_FILE, "trainer.plugins", f"{ROLLOUT}.agent.path", f"{ROLLOUT}.agent.agent_loop_config_path"),
    *(f"{ROLLOUT}.multi_turn.{name}_path" for name in ("tool_config", "function_tool", "environment")),
)
# These name code, or have the model's own code run, or send the responses to an address.
_NEEDING_TRUST = (
    *CODE_FILES,
    *("reward.reward_model.trust_remote_code", "reward.sandbox_fusion.url", f"{ROLLOUT}.multi_turn.builtin_tools"),
)
_PATHS = (*CODE_FILES, "data.val_files", "reward.reward_model.model_path")


def inherited_settings(model: str, data: list[str], given: Mapping[str, Any], grades: bool) -> dict[str, Any]:
    """Returns the settings that `model`'s run changed, by dotted key. It is empty for a model from no run folder.

    `given` has the user's own settings under the schema's names, and none of those is returned.
    """
    found = _settings_of(absolute(model))
    if found is None:
        return {}
    settings, directory = found
    wanted = _PROMPTING + (_GRADING + _CHOICE_OF_ROWS if grades and not settings.sft.enable else ())
    stored = _by_key(settings)
    defaults = _by_key(Settings())
    inherited = {
        key: from_launch_directory(value, directory) if key in _PATHS else value
        for key, value in stored.items()
        if key.startswith(wanted) and not key.startswith(_OF_TRAINING) and value != defaults[key]
    }
    if grades and settings.data.val_files and not settings.sft.enable:  # a greedy validation stays greedy
        inherited[f"{_VALIDATION}.temperature"] = stored[f"{_VALIDATION}.temperature"]
    if settings.sft.enable and settings.sft.enable_thinking_default is not None:
        options = {"enable_thinking": settings.sft.enable_thinking_default}
        inherited["data.apply_chat_template_kwargs"] = settings.data.apply_chat_template_kwargs | options

    dropped = tuple(_superseded(inherited, stored[f"{_VALIDATION}.n"], data, given))
    inherited = {key: value for key, value in inherited.items() if key not in given and not key.startswith(dropped)}
    _check_code(model, inherited, is_trusted=directory is not None, has_data=bool(data))
    return inherited


def _superseded(inherited: Mapping[str, Any], samples: int, data: list[str], given: Mapping[str, Any]) -> list[str]:
    """The keys, or starts of keys, that would work against what the user gave. `samples` is the run's `n`."""
    dropped: list[str] = []
    # All data from Python has the same location, whatever its rows.
    if any(map(is_provided, data)) or (data and not _same_places(data, inherited.get("data.val_files", []))):
        dropped += _CHOICE_OF_ROWS
    if _has_other_reward(given, inherited):
        dropped += _OF_REWARD_FILE
    if "data.max_response_length" in given:
        dropped += _LENGTH_LIMITS
    if given.get(f"{_VALIDATION}.n", samples) != samples:
        dropped += [f"{_VALIDATION}.{name}" for name in ("do_sample", "temperature", "top_p", "top_k")]
    if given.get(f"{_VALIDATION}.do_sample") and not inherited.get(f"{_VALIDATION}.temperature"):
        dropped.append(f"{_VALIDATION}.temperature")
    if f"{_VALIDATION}.temperature" in given:
        dropped.append(f"{_VALIDATION}.do_sample")
    if not find_spec(inherited.get(f"{ROLLOUT}.name", "rlcore")):
        dropped.append(f"{ROLLOUT}.name")
    for path_key, name_key in (
        (f"{ROLLOUT}.agent.path", "name"),
        (f"{ROLLOUT}.multi_turn.environment_path", "environment_name"),
    ):
        if path_key in given and not _same_places([given[path_key]], [inherited.get(path_key)]):
            dropped.append(f"{path_key.rpartition('.')[0]}.{name_key}")
    return dropped


def _settings_of(path: Path) -> tuple[Settings, Path | None] | None:
    """The settings of the run behind a model, and the directory of its launch if it was this user's own."""
    if path.name in ("final", "best") and is_run_folder(path.parent):
        path = path.parent
    if is_run_folder(path) and (path / "config.yaml").exists():
        return stored_settings(path), launch_directory(path)
    if not is_ours(path):
        return None
    if directory := launch_directory(path.parent):
        return stored_settings(path.parent), directory
    try:
        return Settings.model_validate(Checkpoint.open_lazily(path).manifest.settings), None
    except ValueError as error:
        raise UserError(f"{path} does not hold the settings of a run of this rlcore: {first_line(error)}") from error


def _by_key(settings: Settings) -> dict[str, Any]:
    tree = settings.model_dump(mode="json")
    return {key: reduce(getitem, key.split("."), tree) for key in schema_fields()}


def from_launch_directory(value: Any, directory: Path | None) -> Any:
    """Resolves relative paths as the launch did. A hub name stays as it is."""
    if isinstance(value, list):
        return [from_launch_directory(entry, directory) for entry in value]
    if directory and ((directory / value).exists() or glob.glob(value, root_dir=directory, recursive=True)):
        return str(directory / value)
    return value


def _same_places(first: list[Any], second: list[Any]) -> bool:
    return [absolute(str(name)).resolve() for name in first] == [absolute(str(name)).resolve() for name in second]


def _has_other_reward(given: Mapping[str, Any], inherited: Mapping[str, Any]) -> bool:
    name_key = "custom_reward_function.name"
    has_other_file = _REWARD_FILE in given and not _same_places([given[_REWARD_FILE]], [inherited.get(_REWARD_FILE)])
    is_from_python = is_provided(str(given.get(_REWARD_FILE)))
    return has_other_file or (is_from_python and given.get(name_key) != inherited.get(name_key))


def _check_code(model: str, inherited: Mapping[str, Any], is_trusted: bool, has_data: bool) -> None:
    """Refuses to go on without an object that the run was given in Python, or to run code that a stranger names."""
    for key in CODE_FILES if has_data else (*CODE_FILES, "data.val_files"):
        for location in map(str, inherited[key] if isinstance(inherited.get(key), list) else [inherited.get(key)]):
            if is_provided(location):
                raise UserError(
                    f"The run of {model} got its {location.rpartition('/')[2]} from Python, and that is not stored.\n"
                    f"Give it again, as an argument or as a file in {key}. To do without, set that key to null."
                )
    named = [shlex.quote(f"{key}={inherited[key]}") for key in _NEEDING_TRUST if key in inherited]
    if named and not is_trusted:
        raise UserError(
            f"The run of {model} was not launched by you in that folder, so its code is not run unasked.\n"
            f"Read that code, and then give these settings yourself, or set them to null or []: {' '.join(named)}"
        )
