"""Carries the tensors that a run does not train from the starting model's files to its exports, bit for bit.

They are a vision tower, and whatever transformers has no place for, such as a multi-token prediction head.
"""

import copy
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import load_state_dict

from rlcore.checkpoint import Checkpoint
from rlcore.errors import UserError, first_line
from rlcore.pretrained import find_file, open_config
from rlcore.settings.schema.roles import WeightsSettings
from workers.model.loading import config_size, decoder_layers
from workers.model.lora import plain_name
from workers.model.vision import frozen_vision_prefixes

# In the order in which transformers looks for them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# In a checkpoint.
_TENSORS = "starting_model/untrained.safetensors"
_NAMES = "starting_model/tensor_names.json"


@dataclass(frozen=True)
class Untrained:
    """What an export needs of the starting model's files, beside the trained weights."""

    tensors: dict[str, Tensor] = field(default_factory=dict)  # by their stored names, in their stored types
    stored_names: list[str] = field(default_factory=list)  # of all tensors, if transformers renames any as it loads

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @classmethod
    def of_model(cls, model: PreTrainedModel, settings: WeightsSettings) -> Self:
        """Finds the tensors in the files of `settings` that are not in `model`, which was opened from them.

        A frozen vision tower counts among them, so that a checkpoint has it and no export rounds it.
        They stay mapped from the files, so they take no memory until they are written.
        """
        files = {name: file for file in _weight_files(model, settings) for name in load_state_dict(file, "meta")}
        conversions = getattr(model, "_weight_conversions", None) or []
        own_names = {name for name in map(plain_name, model.state_dict(keep_vars=True)) if name}
        loaded_names = _loaded_names(model, own_names, files, copy.deepcopy(conversions))
        dropped = _layers_dropped_by_override(model, settings)
        frozen = frozen_vision_prefixes(model)
        names = [name for name, loaded in loaded_names.items() if loaded not in own_names or loaded.startswith(frozen)]
        names = [name for name in names if not loaded_names[name].startswith(dropped)]
        tensors: dict[str, Tensor] = {}
        for file in sorted({files[name] for name in names}):
            stored = load_state_dict(file)
            for name in (name for name in names if files[name] == file):
                # A pickled file may have views and shared tensors, which safetensors cannot write.
                tensors[name] = stored[name] if file.suffix == ".safetensors" else stored[name].contiguous().clone()
        return cls(tensors, sorted(files) if conversions else [])

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Reads only the files that the manifest's checksums cover. A checkpoint may have neither."""
        listed = checkpoint.manifest.files
        try:
            tensors = load_file(checkpoint.path / _TENSORS) if _TENSORS in listed else {}
            names = json.loads((checkpoint.path / _NAMES).read_bytes()) if _NAMES in listed else []
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise ValueError(f"{_NAMES} is not a list of names")
        except Exception as error:  # safetensors has an exception type of its own
            raise UserError(
                f"{checkpoint.path} is not what rlcore writes: {first_line(error)}. Use another checkpoint."
            ) from error
        return cls(tensors, names)

    def save_in_checkpoint(self, folder: Path) -> None:
        """Lets the checkpoint in `folder` be exported without the starting model."""
        if self.tensors or self.stored_names:
            (folder / _NAMES).parent.mkdir(exist_ok=True)
            (folder / _NAMES).write_text(json.dumps(self.stored_names), encoding="utf-8")
        if self.tensors:
            self.save_tensors(folder / _TENSORS)
            (folder / _TENSORS).chmod((folder / _NAMES).stat().st_mode)  # safetensors ignores the umask

    def save_tensors(self, path: Path) -> None:
        save_file(self.tensors, path, metadata={"format": "pt"})

    def restore_names(self, model: PreTrainedModel) -> None:
        """Makes a model that was built from a checkpoint save its tensors under the starting model's names.

        `save_pretrained` reverses the conversions that loading has used, so this records those that the names need.
        """
        if self.stored_names:
            conversions = get_model_conversion_mapping(model)
            _loaded_names(model, model.state_dict(), self.stored_names, conversions)
            model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]


def _weight_files(model: PreTrainedModel, settings: WeightsSettings) -> list[Path]:
    stated = getattr(model.config, "transformers_weights", None)
    candidates = (find_file(str(settings.path), name) for name in ([stated] if stated else _WEIGHT_FILES))
    first = next(filter(None, candidates), None)
    if first is None:
        raise UserError(f"The weights of {settings.path} have gone since they were loaded. Put them back.")
    if first.suffix != ".json":
        return [first]
    return [first.parent / name for name in sorted(set(json.loads(first.read_bytes())["weight_map"].values()))]


def _loaded_names(
    model: PreTrainedModel, own_names: Collection[str], stored_names: Iterable[str], conversions: list[Any]
) -> dict[str, str]:
    """Maps each stored name to the name that transformers gives it on loading. Marks the `conversions` that it uses."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    known = dict.fromkeys(own_names, True)
    names = {}
    for name in sorted(stored_names, key=dot_natural_key):  # some renamings depend on the names before
        converted = rename_source_key(name, renamings, converters, model.base_model_prefix, known)[0]
        names[name] = name if name in known and converted not in known else converted
    return names


def _layers_dropped_by_override(model: PreTrainedModel, settings: WeightsSettings) -> tuple[str, ...]:
    """The name prefixes of the layers that `override_config` has cut off, which an export must not have."""
    if not settings.override_config:
        return ()
    stored_config = open_config(settings.model_copy(update={"override_config": {}})).get_text_config(decoder=True)
    layers = decoder_layers(model)
    path = next(name for name, module in model.named_modules() if module is layers[0]).removesuffix(".0")
    return tuple(f"{path}.{number}." for number in range(len(layers), config_size(stored_config, "num_hidden_layers")))
