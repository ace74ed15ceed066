"""Finds a model's files, and loads its config and tokenizer with the settings' overrides. No weights are read."""

import json
import logging
from pathlib import Path
from typing import Any, TypeVar

from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils import cached_file

from rlcore.checkpoint import MODEL_FILES, Checkpoint, checkpoint_steps, is_ours, is_run_folder, not_ours
from rlcore.coded_warning import CodedWarning
from rlcore.errors import UserError, first_line, suggest
from rlcore.paths import absolute
from rlcore.settings.schema.roles import ModelSettings, WeightsSettings

logger = logging.getLogger(__name__)

_MODEL_KEY = "actor_rollout_ref.model.path"
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_PROCESSOR_TEMPLATE = "chat_template.json"  # a processor prefers it to the template that a tokenizer saves
Weights = TypeVar("Weights", bound=WeightsSettings)


def locate(model: Weights, key: str = _MODEL_KEY) -> Weights:
    """Checks a model's paths, and returns its settings with the local ones made absolute for the workers.

    A run folder stands for its newest model. A checkpoint gives the folder of its config and tokenizer, whose weights
    `trainer.export.exported` supplies. `key` is the setting that error messages name.
    """
    if not model.path:
        raise UserError(f"Set {key} to a model's folder, or to its name on the Hugging Face hub.")
    name = model.path
    folder = _model_folder(absolute(model.path))
    if model.lora_adapter_path:
        adapter = absolute(model.lora_adapter_path)
        if not (adapter / "adapter_config.json").is_file():
            raise UserError(
                f"lora_adapter_path must be a folder that peft saved, and {adapter} has no adapter_config.json."
            )
        if adapter.resolve() == (folder / "lora_adapter").resolve():
            raise UserError(
                f"{folder} has the adapter of lora_adapter_path merged in already, so it would count twice.\n"
                f"Set {key} to the model that the adapter was trained on, or leave lora_adapter_path out."
            )
        model = model.model_copy(update={"lora_adapter_path": str(adapter)})
    if isinstance(model, ModelSettings) and model.tokenizer_path and absolute(model.tokenizer_path).exists():
        model = model.model_copy(update={"tokenizer_path": str(_model_folder(absolute(model.tokenizer_path)))})
    if (folder / "config.json").is_file():
        return model.model_copy(update={"path": str(folder)})
    if folder.exists() or name.startswith(("/", "~", ".")) or name.count("/") > 1:
        raise UserError(
            f"There is no model at {folder}: {'it has no config.json' if folder.exists() else 'no such folder'}.\n"
            f"Set {key} to a folder written by save_pretrained, a run folder, a checkpoint, "
            "or to a name on the Hugging Face hub."
        )
    return model


def checkpoint_of(located: str | None) -> Path | None:
    """The checkpoint that has the weights of a path from `locate`, or None if that folder has its own."""
    folder = Path(located or "")
    return folder.parent if folder.name == MODEL_FILES and is_ours(folder.parent) else None


def _model_folder(path: Path) -> Path:
    if is_run_folder(path):
        if (path / "final").is_dir():  # a run that goes on from its end moves final/ away
            return path / "final"
        steps = checkpoint_steps(path)
        if not steps:
            best = f" Its best model so far is {path / 'best'}." if (path / "best").is_dir() else ""
            raise UserError(f"The run in {path} has no final model and no checkpoint.{best}")
        path = path / f"global_step_{steps[-1]}"
    if is_ours(path):
        return Checkpoint.open_lazily(path).path / MODEL_FILES
    if (path / "actor").is_dir() and path.name.startswith("global_step_"):
        raise UserError(not_ours(path))
    return path


def open_config(model: WeightsSettings, key: str = _MODEL_KEY) -> Any:
    config = _open(AutoConfig, str(model.path), model.trust_remote_code, key)
    _override(config, model.override_config, f"{key.rpartition('.')[0]}.override_config")
    return config


def is_vision_language(config: Any) -> bool:
    """Whether this is a decoder with a vision tower, which transformers does not open whole as a causal language model.

    One that it does open so, such as Gemma 3, is trained like any other.
    """
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    is_built_in = type(config).__module__.startswith("transformers.")
    if whole is None or config.is_encoder_decoder or not is_built_in:
        return False
    return bool(whole != MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type))


def find_file(location: str, name: str) -> Path | None:
    """A file of a model in a folder or on the hub, or None if the model has none by that name."""
    try:
        found = cached_file(location, name, _raise_exceptions_for_missing_entries=False)
    except OSError as error:
        raise UserError(f"Cannot get {name} of {location}: {first_line(error)}") from error
    return Path(found) if found else None


def read_processor_files(model: ModelSettings) -> dict[str, bytes]:
    """The files of a multimodal model's processor, by name. They are only copied, so no image library is needed."""
    config = open_config(model)
    if config.get_text_config(decoder=True) is config:
        return {}
    has_other_template = model.custom_chat_template or model.tokenizer_path not in (None, model.path)
    names = _PROCESSOR_FILES if has_other_template else (*_PROCESSOR_FILES, _PROCESSOR_TEMPLATE)
    paths = {name: find_file(str(model.path), name) for name in names}
    if not any(paths[name] for name in _PROCESSOR_FILES):
        logger.warning(
            CodedWarning(
                "processor_missing",
                f"no processor files were found for {model.path}, so the trained model will have none. "
                "To use it on images, save the original model's processor beside it.",
            )
        )
    try:
        return {name: path.read_bytes() for name, path in paths.items() if path}
    except OSError as error:
        raise UserError(f"Cannot read the processor of {model.path}: {error}") from error


def open_tokenizer(model: ModelSettings, key: str = _MODEL_KEY) -> Any:
    path = str(model.tokenizer_path or model.path)
    location = str(_model_folder(absolute(path))) if absolute(path).is_dir() else path
    tokenizer = _open(AutoTokenizer, location, model.trust_remote_code, key)
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise UserError(f"{path} has no tokenizer. Save one there with tokenizer.save_pretrained.")
    if model.custom_chat_template:
        tokenizer.chat_template = model.custom_chat_template
    elif not tokenizer.chat_template:
        tokenizer.chat_template = _template_of_processor(location)
    return tokenizer


def _template_of_processor(location: str) -> str | None:
    """Some vision-language models store their chat template for the processor alone."""
    try:
        path = find_file(location, _PROCESSOR_TEMPLATE)
    except UserError:  # a model with no template at all must still open when the hub fails
        return None
    if path is None:
        return None
    try:
        template = json.loads(path.read_bytes())["chat_template"]
        if not isinstance(template, str):
            raise TypeError("its chat_template is not a string")
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"Cannot read a chat template from {path}: {first_line(error)}.\n"
            "Restore the file, or set actor_rollout_ref.model.custom_chat_template."
        ) from error
    return template


def _open(auto_class: Any, path: str, trust_remote_code: bool, key: str) -> Any:
    try:
        return auto_class.from_pretrained(path, trust_remote_code=trust_remote_code)
    except Exception as error:  # the hub's client and the tokenizers raise many types, including plain Exception
        where = "" if absolute(path).exists() else ", which is not a local folder, from the hub"
        cause = first_line(error)
        if cause.endswith(":") and error.__cause__:  # as for a config entry of the wrong type
            cause += f" {first_line(error.__cause__)}"
        needed = "a config.json" if auto_class is AutoConfig else "a model and its tokenizer"
        raise UserError(
            f"Cannot open the model {path}{where}: {cause}\n"
            f"{key} must be a folder with {needed}, or a name that the Hugging Face hub "
            f"serves to you. A model with code of its own needs {key.rpartition('.')[0]}.trust_remote_code=true."
        ) from error


def _override(config: Any, changes: dict[str, Any], section: str) -> None:
    """Applies `changes` to a transformers config in place. `section` is the setting that error messages name."""
    for name, value in changes.items():
        key = f"{section}.{name}"
        current = getattr(config, name, None)
        if name in ("rope_scaling", "rope_theta") and hasattr(config, "rope_parameters"):  # transformers 4's names
            rope = {name: value} if name == "rope_theta" else value or {}
            config.rope_parameters |= {"rope_type" if entry == "type" else entry: rope[entry] for entry in rope}
        elif not hasattr(config, name):
            raise UserError(f"{key} is not in the model's config.{suggest(name, config.to_dict())}")
        elif isinstance(value, dict) and hasattr(current, "to_dict"):
            _override(current, value, key)
        else:
            try:
                setattr(config, name, current | value if isinstance(current, dict) else value)
            except Exception as error:  # huggingface_hub has its own exception type for a value of the wrong type
                raise UserError(f"{key}={value} is refused: {first_line(error)}") from error
    if changes and hasattr(config, "rope_parameters"):
        config.standardize_rope_params()
