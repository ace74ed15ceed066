"""Tells a vision-language model's tower from its decoder. The model keeps its own class and parameter names.

A run on text alone removes the tower, which is then never called, and an image's placeholder is a token like any other.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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


def vision_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The vision tower and its projector, by name: the modules with weights beside the decoder and the head."""
    found = {}
    for path, parent in _above_decoder(model).items():
        for name, child in parent.named_children():
            has_weights = any(True for _ in child.parameters())
            if has_weights and _text_modules(model).isdisjoint(child.modules()):
                found[f"{path}.{name}" if path else name] = child
    return found


def remove_vision(model: PreTrainedModel) -> None:
    """Leaves a vision-language model with only its decoder and its head. Any other model is unchanged.

    So the vision tower and its projector are not sharded, adapted, decayed, synced to an engine or in the memory plan.
    """
    for parent in _above_decoder(model).values():
        for name, _ in list(parent.named_parameters(recurse=False)):
            setattr(parent, name, None)
    for name in vision_modules(model):
        model.set_submodule(name, RemovedModule(f"The module {name} of {type(model).__name__}"))


@contextmanager
def vision_set_aside(model: PreTrainedModel) -> Iterator[None]:
    """Inside the block the model has no vision tower. It gets it back frozen."""
    modules = vision_modules(model)
    for name in modules:
        model.set_submodule(name, RemovedModule(name))
    try:
        yield
    finally:
        for name, module in modules.items():
            model.set_submodule(name, module.requires_grad_(False))


def frozen_vision_prefixes(model: PreTrainedModel) -> tuple[str, ...]:
    """How the names of a frozen tower's tensors begin. An export takes those from the starting model's files."""
    is_trained = any(parameter.requires_grad for parameter in vision_parameters(model))
    return () if is_trained else tuple(f"{name}." for name in vision_modules(model))


def freeze_vision(model: PreTrainedModel) -> None:
    for module in vision_modules(model).values():
        module.requires_grad_(False)


def vision_parameters(model: PreTrainedModel) -> list[nn.Parameter]:
    return [parameter for module in vision_modules(model).values() for parameter in module.parameters()]


def placeholder_ids(model: PreTrainedModel) -> tuple[int, ...]:
    """The tokens that stand for a part of an image or a video, in a model that has kept its vision tower."""
    if not vision_modules(model):
        return ()
    ids = (getattr(model.config, name, None) for name in ("image_token_id", "video_token_id"))
    return tuple(token for token in ids if token is not None)


def _text_modules(model: PreTrainedModel) -> set[nn.Module]:
    head = model.score if hasattr(model, "score") else model.get_output_embeddings()
    return {model.get_decoder(), model.get_input_embeddings(), head}


def _above_decoder(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The modules of a vision-language model that hold its decoder or its head, and are neither, by name."""
    if not is_vision_language(model.config):
        return {}
    text = _text_modules(model)
    inside = {module for part in text for module in part.modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if module not in inside and not text.isdisjoint(module.modules())
    }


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
