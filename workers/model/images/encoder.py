"""Runs a model's vision tower outside its forward pass, and hands the features to that pass.

So an image is encoded once however many sequences have it, and a pass may hold any part of an image's tokens.
"""

import inspect
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from rlcore.batching.batch import Batch
from rlcore.errors import UserError
from rlcore.types import Images, PromptImage
from workers.memory.transfers import upload
from workers.model.images.cache import ImageCache
from workers.model.images.layout import TEXT, ImageLayout
from workers.model.loading import tower_fingerprint, vision_layers
from workers.model.vision import vision_modules, vision_parameters


class ImageEncoder:
    """Encodes one image at a time, so an image's features do not depend on the others in a pass."""

    def __init__(self, model: PreTrainedModel, cache: ImageCache, weights_change: bool = False) -> None:
        """`model` is not sharded yet. A tower that needs no gradient shares its features with any equal tower.

        `weights_change` says that it does not, because it is an engine's copy of a tower that is being trained.
        """
        if "mm_encoder_outputs" not in inspect.signature(model.forward).parameters:
            raise UserError(
                f"transformers {transformers.__version__} cannot give {type(model).__name__} an image that is encoded "
                "already. Upgrade transformers."
            )
        self._model = model
        self._cache = cache
        self._modules = list(vision_modules(model).values())
        self._placeholder = model.config.image_token_id
        self._rope_index = getattr(model.base_model, "get_rope_index", None)
        self._weights_change = weights_change
        self._tower: Hashable = object() if weights_change else tower_fingerprint(model)
        self._is_trained = any(parameter.requires_grad for parameter in vision_parameters(model))
        if self._is_trained:  # a patch has as many activations as a token, and an image has several patches a token
            for layer in vision_layers(model):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def note_new_weights(self) -> None:
        """An engine calls this when it loads weights, so that it uses no features that the old ones made."""
        if self._weights_change:
            self._tower = object()

    def lay_out(self, token_ids: Tensor, images: Images) -> ImageLayout:
        """Describes one whole sequence, `token_ids` [tokens] on the CPU."""
        is_placeholder = token_ids == self._placeholder
        image_numbers = torch.full_like(token_ids, TEXT)
        feature_rows = torch.zeros_like(token_ids)
        counts = []
        for number, image in enumerate(images):
            places = image.start + is_placeholder[image.start : image.end].nonzero()[:, 0]
            image_numbers[places] = number
            feature_rows[places] = torch.arange(len(places))
            counts.append(len(places))
        if sum(counts) != is_placeholder.sum():
            raise ValueError("A sequence has an image placeholder that belongs to none of its images.")
        return ImageLayout(list(images), counts, image_numbers, feature_rows, self._positions(is_placeholder, images))

    def lay_out_batch(self, batch: Batch) -> ImageLayout:
        """Describes all the `token_ids` of a batch that has images."""
        rows = batch.token_ids.split(batch.offsets.diff().tolist())
        return ImageLayout.join(list(map(self.lay_out, rows, batch.images)))

    def model_arguments(self, layout: ImageLayout, rows: int, device: torch.device) -> dict[str, Any]:
        """The arguments of a forward pass over the tokens of `layout`, which fill `rows` rows of one length."""
        positions = upload(layout.positions, device).unflatten(1, (rows, -1))
        arguments: dict[str, Any] = {"position_ids": positions if self._rope_index else positions[0]}
        is_placeholder = layout.image_numbers != TEXT
        if not is_placeholder.any():
            return arguments
        numbers = layout.image_numbers[is_placeholder]
        parts: list[Tensor] = []
        start_of_digest: dict[str, int] = {}
        starts = torch.zeros(len(layout.images), dtype=torch.long)
        for number in numbers.unique().tolist():
            image = layout.images[number]
            if image.digest not in start_of_digest:
                start_of_digest[image.digest] = sum(part.shape[1] for part in parts)
                parts.append(self._features(image, layout.placeholder_counts[number], device))
            starts[number] = start_of_digest[image.digest]
        feature_rows = upload(starts[numbers] + layout.feature_rows[is_placeholder], device)
        embeddings, *deepstack = torch.cat(parts, dim=1).index_select(1, feature_rows)
        outputs: Any = BaseModelOutputWithPooling(pooler_output=(embeddings,))
        outputs.deepstack_features = [(features,) for features in deepstack]
        return arguments | {"mm_encoder_outputs": {"image": outputs}}

    def with_tower_gradient(self, hidden: Tensor) -> Tensor:
        """Returns `hidden` [tokens, hidden], whose backward pass now gives a trained tower a gradient of 0 at least.

        A rank with no image then reduces the same parameters as the others, so FSDP does not hang.
        """
        if not (self._is_trained and torch.is_grad_enabled()):
            return hidden
        parameters = (parameter for module in self._modules for parameter in module.parameters())
        return hidden + torch.cat([parameter.flatten()[:0] for parameter in parameters]).sum()

    def _positions(self, is_placeholder: Tensor, images: Images) -> Tensor:
        """From `is_placeholder` [tokens] to [axes, tokens]."""
        if not (self._rope_index and images):
            return torch.arange(len(is_placeholder)).expand(3 if self._rope_index else 1, -1)
        kinds = is_placeholder.long()[None]
        grids = torch.cat([self._cache.grid(image, self._dtype) for image in images])
        positions, _ = self._rope_index(kinds, mm_token_type_ids=kinds, image_grid_thw=grids)  # it reads no token's id
        return positions[:, 0]

    def _features(self, image: PromptImage, placeholders: int, device: torch.device) -> Tensor:
        """Returns the image's embeddings, and then what Qwen3-VL adds to its first layers: [1 + layers, n, hidden]."""
        if self._is_trained:
            features = self._encode(image, device)
        else:
            tower = (self._tower, self._dtype)
            features = self._cache.features(image, tower, partial(self._encode, image, device)).to(device)
        if features.shape[1] != placeholders:
            raise UserError(
                f"The vision tower of {self._model.name_or_path} makes {features.shape[1]} tokens of an image, and the "
                f"processor has written {placeholders} placeholders for it.\n"
                "Check data.mm_processor_kwargs, and that the processor's files are this model's."
            )
        return features

    def _encode(self, image: PromptImage, device: torch.device) -> Tensor:
        inputs = {name: value.to(device) for name, value in self._cache.pixel_inputs(image, self._dtype).items()}
        outputs = self._model.base_model.get_image_features(**inputs, return_dict=True)
        layers = [outputs.pooler_output, *(getattr(outputs, "deepstack_features", None) or ())]
        return torch.stack([torch.cat(list(tiles)).flatten(0, -2) for tiles in layers])

    @property
    def _dtype(self) -> torch.dtype:
        """The type in which the tower computes. Under FSDP that holds only during a pass."""
        return next(self._modules[0].parameters()).dtype
