"""Runs a vision-language model on text: as its own class, with its own parameter names, and without its vision tower.

On text these models never call the tower, and an image's placeholder is a token like any other.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from rlcore.errors import UserError
from rlcore.pretrained import is_vision_language


class RemovedModule(nn.Module):
    """Takes the place of a removed module. With `None` there, a model that needs the module might skip it silently."""

    def __init__(self, description: str) -> None:
        super().__init__()
        self._description = description

    def forward(self, *_: Any, **__: Any) -> None:
        raise UserError(f"{self._description} runs even on text alone, which is not supported. Choose another model.")


def language_model_class(config: Any) -> Any:
    """The auto class that opens a model as it was saved. `AutoModelForCausalLM` may give only its text part."""
    return AutoModelForImageTextToText if is_vision_language(config) else AutoModelForCausalLM


def remove_vision(model: PreTrainedModel) -> None:
    """Leaves a vision-language model with only its decoder and its head. Any other model is unchanged.

    So the vision tower and its projector are not sharded, adapted, decayed, synced to an engine or in the memory plan.
    """
    if not is_vision_language(model.config):
        return
    head = model.score if hasattr(model, "score") else model.get_output_embeddings()
    kept = {model.get_decoder(), model.get_input_embeddings(), head}

    def prune(parent: nn.Module) -> None:
        for name, _ in list(parent.named_parameters(recurse=False)):
            setattr(parent, name, None)
        for name, child in list(parent.named_children()):
            if child in kept:
                continue
            if not kept.isdisjoint(child.modules()):
                prune(child)
            elif child.state_dict():
                setattr(parent, name, RemovedModule(f"The module {name} of {type(model).__name__}"))

    if model not in kept:
        prune(model)


def text_only_renames(model: PreTrainedModel) -> dict[str, str]:
    """Patterns and replacements that turn the names in a text-only class into those in this vision-language model.

    The first release trained Qwen3.5 as `Qwen3_5ForCausalLM`, so its checkpoints and adapters have that class's names.
    """
    if not is_vision_language(model.config):
        return {}
    paths = {module: name for name, module in model.named_modules()}
    decoder = paths[model.get_input_embeddings()].rpartition(".")[0]  # Llama 4's `get_decoder` gives its parent
    members = "|".join(sorted({name.partition(".")[0] for name in model.get_submodule(decoder).state_dict()}))
    return {
        rf"^model\.(?=(?:{members})\b)": f"{decoder}.",
        r"^lm_head\.": f"{paths[model.get_output_embeddings()]}.",
    }


def renamed(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name
