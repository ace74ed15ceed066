"""Writes a model's weights and configs as `from_pretrained` reads them."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.modeling_utils import load_state_dict

from workers.model.storage.untrained import Untrained
from workers.model.vision import frozen_vision_prefixes

_INDEX = "model.safetensors.index.json"
_UNTRAINED_SHARD = "model-untrained.safetensors"


def save_model(
    model: PreTrainedModel, state: dict[str, Tensor], untrained: Untrained, folder: Path, dtype: torch.dtype
) -> None:
    """Writes a folder for `from_pretrained`. `state` holds full tensors, with the parameters in `dtype`."""
    model.generation_config = _unvalidated(model.generation_config)
    frozen = frozen_vision_prefixes(model)
    model.save_pretrained(folder, state_dict={name: state[name] for name in state if not name.startswith(frozen)})
    save_config(model, folder, dtype)  # save_pretrained wrote the type of the model's own weights
    if untrained.tensors:
        _add_shard(untrained, folder)
    for weights in folder.rglob("*.safetensors"):  # safetensors ignores the umask, and only the owner could read them
        shutil.copymode(folder / "config.json", weights)


def save_config(model: PreTrainedModel, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = dtype
    config.get_text_config(decoder=True).dtype = dtype
    config.save_pretrained(folder)


def save_generation_config(model: PreTrainedModel, folder: Path) -> None:
    _unvalidated(model.generation_config).save_pretrained(folder)


class _UnvalidatedGenerationConfig(GenerationConfig):
    """Generation settings that can always be saved.

    transformers loads some settings with only a warning, such as `top_k` without `do_sample`, and may then refuse
    to save them. rlcore does not sample with these settings, so it passes them on unchanged.
    """

    def validate(self, *_: Any, **__: Any) -> None:
        pass


def _unvalidated(config: GenerationConfig) -> GenerationConfig:
    return _UnvalidatedGenerationConfig.from_dict(config.to_dict())


def _add_shard(untrained: Untrained, folder: Path) -> None:
    """Adds the untrained tensors as a further file. Given to `save_pretrained`, they could be renamed or converted."""
    if (folder / _INDEX).exists():
        index = json.loads((folder / _INDEX).read_bytes())
    else:  # beside a model.safetensors, transformers would ignore the index
        shard = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
        tensors = load_state_dict(shard, "meta")
        size = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": dict.fromkeys(tensors, shard.name)}
    assert index["weight_map"].keys().isdisjoint(untrained.tensors), "a trained tensor would be overwritten"
    untrained.save_tensors(folder / _UNTRAINED_SHARD)
    index["metadata"]["total_size"] += untrained.nbytes
    index["weight_map"] |= dict.fromkeys(untrained.tensors, _UNTRAINED_SHARD)
    (folder / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")
