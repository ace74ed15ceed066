"""Gives vLLM prompts whose images are processed already. Only the engine's own processes import this."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.inputs import mm_input
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

from rlcore.types import ImageUse
from workers.rollout.external.images import ProcessedImage

_CACHE_GIB = 1  # of pixel values in the engine's core process, so that a group's requests share one copy there


def image_arguments(images: ImageUse | None) -> dict[str, Any]:
    """With images, vLLM needs a tokenizer and a processor only to make the largest input, for its memory profile."""
    if images is None:
        return {"skip_tokenizer_init": True, "language_model_only": True}
    most = {"image": images.most_in_sequence} if images.most_in_sequence else {}
    return {
        "limit_mm_per_prompt": most | {"video": 0},
        "mm_processor_kwargs": images.processor_options,
        "mm_device_do_normalize": False,  # the pixel values arrive normalised
        "mm_processor_cache_gb": _CACHE_GIB,
    }


def prompt_with_images(renderer: Any, prompt_ids: list[int], images: Sequence[ProcessedImage], salt: str) -> Any:
    """The prompt in the form that vLLM's own processor ends with, which vLLM neither tokenises nor expands.

    An image's name is its key in the prefix cache and in the cache of the tower's outputs. It includes `salt`, so new
    weights never get an old tower's outputs, and requests that are running keep theirs.
    """
    names = [f"{salt}:{image.digest}" for image in images]
    items = [_item(renderer.get_mm_processor(), image) for image in images]
    if (cache := renderer.mm_processor_cache) is not None:  # it returns None for an item that the core has
        for name in names:
            cache.touch_sender_cache_item(name)
        items = [cache.get_and_update_item((item, []), name)[0] for item, name in zip(items, names, strict=True)]
        cache.release_sender_touches()
    places = [
        PlaceholderRange(
            image.start, len(image.is_placeholder), None if image.is_placeholder.all() else image.is_placeholder.clone()
        )
        for image in images
    ]
    return mm_input(
        prompt_ids, MultiModalKwargsItems(image=items), {"image": names}, {"image": places}, cache_salt=salt
    )


def forget_images(renderer: Any, prompt: Any) -> None:
    """Makes the next prompt with one of this prompt's images send its pixel values again."""
    if (cache := renderer.mm_processor_cache) is not None:
        for name in prompt["mm_hashes"]["image"]:
            cache.invalidate(name)


def _item(processor: Any, image: ProcessedImage) -> Any:
    inputs = image.pixel_inputs
    if "pixel_attention_mask" in inputs:  # vLLM takes the tiles with no batch dimension, and their number
        inputs = {name: tensor[0] for name, tensor in inputs.items()}
        inputs["num_patches"] = torch.tensor([len(inputs["pixel_values"])])
    return processor.build_mm_kwargs_from_processed_tensors(inputs)["image"][0]
