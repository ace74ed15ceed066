"""Opens the tokenizer and the data, and refuses what cannot work, before any weights load."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer
from transformers.utils import cached_file

from rlcore.data.prompts import PromptSet
from rlcore.data.tokenize import Codec
from rlcore.errors import UserError, first_line
from rlcore.paths import absolute
from rlcore.rewards.functions import require_rewards_for
from rlcore.settings.schema import DataSettings, ModelSettings, Settings

_MODEL_KEY = "actor_rollout_ref.model.path"


@dataclass(frozen=True)
class Inputs:
    model: ModelSettings  # with a path that means the same on a worker
    codec: Codec
    stop_ids: frozenset[int]
    training: PromptSet
    validation: PromptSet


def open_inputs(settings: Settings) -> Inputs:
    data = settings.data
    if not data.train_files:
        raise UserError("Set data.train_files to a parquet file, or try --config-name quickstart.")
    model = _locate(settings.actor_rollout_ref.model)
    config, tokenizer = _open(model)
    _check_context(config.get_text_config(decoder=True), data)
    codec = Codec(tokenizer)
    training, validation = (PromptSet(files, codec, data) for files in (data.train_files, data.val_files))
    if len(training) < data.train_batch_size:
        raise UserError(
            f"data.train_batch_size is {data.train_batch_size}, but the training data has {_size(training)}.\n"
            "Lower the batch size, or add rows."
        )
    if data.val_files and not len(validation):
        raise UserError(f"The validation data has {_size(validation)}. Add rows, or unset data.val_files.")
    if settings.custom_reward_function.path is None:
        require_rewards_for(training.data_sources | validation.data_sources)
    return Inputs(model, codec, _stop_ids(model, config, tokenizer), training, validation)


def _size(prompts: PromptSet) -> str:
    dropped = f", after {prompts.dropped} over data.max_prompt_length were dropped" if prompts.dropped else ""
    return f"{len(prompts)} rows{dropped}"


def _locate(model: ModelSettings) -> ModelSettings:
    if not model.path:
        raise UserError(f"Set {_MODEL_KEY} to a model's folder, or to its name on the Hugging Face hub.")
    folder = absolute(model.path)
    if (folder / "config.json").is_file():
        return model.model_copy(update={"path": str(folder)})
    if folder.exists() or model.path.startswith(("/", "~", ".")) or model.path.count("/") > 1:
        raise UserError(
            f"There is no model at {folder}: {'it has no config.json' if folder.exists() else 'no such folder'}.\n"
            f"Set {_MODEL_KEY} to a folder written by save_pretrained, or to a name on the Hugging Face hub."
        )
    return model


def _open(model: ModelSettings) -> tuple[Any, Any]:
    try:
        config = AutoConfig.from_pretrained(model.path, trust_remote_code=model.trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(model.path, trust_remote_code=model.trust_remote_code)
    except Exception as error:  # the hub's client and the tokenizers raise many kinds, some of them bare
        where = "" if absolute(str(model.path)).exists() else ", which is no folder here, from the hub"
        raise UserError(
            f"Cannot open the model {model.path}{where}: {first_line(error)}\n"
            f"{_MODEL_KEY} must be a folder with a model and its tokenizer, or a name that the Hugging Face hub "
            "serves to you. A model with code of its own needs actor_rollout_ref.model.trust_remote_code=true."
        ) from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not model.trust_remote_code:
        raise UserError(f"{model.path} is a {config.model_type} model, not a causal language model. Choose another.")
    if getattr(config, "quantization_config", None):
        raise UserError(f"{model.path} is quantised, so it cannot be trained. Use its unquantised version.")
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise UserError(f"{model.path} has no tokenizer. Save one there with tokenizer.save_pretrained.")
    return config, tokenizer


def _check_context(config: Any, data: DataSettings) -> None:
    positions = getattr(config, "max_position_embeddings", None) or 0
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn":  # it stretches the context, and leaves the stated one as it was
        positions = max(positions, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
    if 0 < positions < data.max_prompt_length + data.max_response_length:
        raise UserError(
            f"The model has {positions} positions, but data.max_prompt_length + data.max_response_length is "
            f"{data.max_prompt_length} + {data.max_response_length}. Lower them, or use a longer-context model."
        )


def _stop_ids(model: ModelSettings, config: Any, tokenizer: Any) -> frozenset[int]:
    """The one thing that generation_config.json is read for."""
    stated = getattr(config.get_text_config(decoder=True), "eos_token_id", None)
    with suppress(OSError, json.JSONDecodeError):  # many models have no such file, and transformers skips a bad one
        # Its other settings are not even parsed, so none of them can be in the way.
        file = cached_file(model.path, "generation_config.json")
        own = json.loads(Path(file).read_bytes()).get("eos_token_id")
        stated = stated if own is None else own
    ids = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    return frozenset(token for token in ids if token is not None)
