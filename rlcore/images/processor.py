"""A model's image processor: the pixel values of an image, and the tokens that stand for it in a sequence.

It always uses transformers' Pillow implementation. So a run gives the same result with or without torchvision, and
needs no video processor.
"""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import transformers
from PIL import Image

from rlcore.errors import UserError, first_line, suggest
from rlcore.images.decoding import BadImage, decode_image
from rlcore.pretrained import open_config, open_tokenizer
from rlcore.settings.schema.roles import ModelSettings, WeightsSettings

if TYPE_CHECKING:
    from torch import Tensor

_QWEN = "Qwen2VLImageProcessorPil"
# The model types that take images, with the class of each one's image processor.
IMAGE_MODELS = {
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "glm4v": "Glm4vImageProcessorPil",
    "idefics3": "Idefics3ImageProcessorPil",
    "smolvlm": "SmolVLMImageProcessorPil",
}
_OPTIONS_KEY = "data.mm_processor_kwargs"
_SIZE_ALIASES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
# These would change the form of the processor's output, which the model fixes.
_RESERVED_OPTIONS = {"return_tensors", "return_row_col_info", "data_format", "input_data_format", "device", "do_pad"}


class ImageProcessor:
    """`options` is `data.mm_processor_kwargs`. `key` is the model's setting, for error messages."""

    def __init__(
        self, model: WeightsSettings, options: dict[str, Any], key: str = "actor_rollout_ref.model.path"
    ) -> None:
        self._model = model
        self._config = open_config(model, key)
        if self._config.model_type not in IMAGE_MODELS:
            raise UserError(
                f"{key}={model.path} is a {self._config.model_type} model, and "
                f"images work only with these types: {', '.join(IMAGE_MODELS)}."
            )
        try:
            self._processor = getattr(transformers, IMAGE_MODELS[self._config.model_type]).from_pretrained(model.path)
        except Exception as error:  # the hub's client raises many types
            raise UserError(
                f"Cannot open the image processor of {model.path}: {first_line(error)}\n"
                "Save the original model's processor beside the model."
            ) from error
        self._is_tiled = hasattr(self._processor, "do_image_splitting")
        self._options = self._checked(options)
        self._tokens_in_tile = self._options.pop("image_seq_len", None)
        self._tokens_by_grid: dict[tuple[int, int], tuple[int, ...]] = {}
        self.image_token_id: int = self._config.image_token_id
        video_token_id = getattr(self._config, "video_token_id", None)
        self.placeholder_ids = frozenset({self.image_token_id, video_token_id} - {None})
        self.patch_size: int = self._config.vision_config.patch_size
        self._check_against_model()

    def pixel_inputs(self, file: bytes) -> dict[str, "Tensor"]:
        """The keyword arguments of the model's `get_image_features` for one image.

        They are `pixel_values` [patches, values] and `image_grid_thw` [1, 3]. For a model that cuts an image into
        tiles they are `pixel_values` [1, tiles, 3, height, width] and `pixel_attention_mask` [1, tiles, height, width].
        """
        inputs = self._processor([decode_image(file)], return_tensors="pt", **self._options)
        return {name: inputs[name] for name in self._processor.model_input_names}

    def tokens(self, width: int, height: int) -> tuple[int, ...]:
        """The tokens that replace the placeholder of an image of this size, once it is upright."""
        try:
            return self._tile_tokens(width, height) if self._is_tiled else self._patch_tokens(width, height)
        except (ValueError, ZeroDivisionError) as error:
            raise BadImage(
                f"has {width:,} x {height:,} pixels, which the model's processor refuses: {first_line(error)}"
            ) from error

    @property
    def description(self) -> dict[str, Any]:
        """All that decides an image's pixel values and its number of tokens. Equal ones can share a sequence."""
        names = set(self._processor.valid_kwargs.__annotations__) - _RESERVED_OPTIONS - set(_SIZE_ALIASES)
        values = {name: self._setting(name) for name in sorted(names)}
        plain = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
        sizes = {name: dict(plain[name]) for name in ("size", "max_image_size") if plain.get(name)}
        tile = {"image_seq_len": self._model_tokens_in_tile} if self._is_tiled else {}
        return plain | sizes | tile | {"image_token_id": self.image_token_id}

    def _setting(self, name: str) -> Any:
        return self._options.get(name, getattr(self._processor, name, None))

    def _checked(self, given: dict[str, Any]) -> dict[str, Any]:
        options = dict(given)
        if isinstance(options.get("images_kwargs"), dict):
            options |= options.pop("images_kwargs")
        known = set(self._processor.valid_kwargs.__annotations__) - _RESERVED_OPTIONS
        known = known | {"image_seq_len"} if self._is_tiled else known - {"image_seq_len"}
        for name in options:
            if name not in known:
                raise UserError(
                    f"{_OPTIONS_KEY}.{name} is not an option for the images of a {self._config.model_type} model."
                    f"{suggest(name, known) or ' Its `size` option sets how large they are.'}"
                )
        options = {name: value for name, value in options.items() if value is not None}
        edges = {edge: options.pop(name) for name, edge in _SIZE_ALIASES.items() if name in options}
        size = options.get("size", {})
        if not isinstance(size, dict):
            raise UserError(f"{_OPTIONS_KEY}.size must be a mapping such as {dict(self._processor.size)}.")
        if not self._is_tiled and (edges or size):  # the processor needs both edges
            options["size"] = dict(self._processor.size) | size | edges
        for name in ("size", "max_image_size"):
            values = options.get(name, {})
            if not isinstance(values, dict) or not all(type(value) is int and value > 0 for value in values.values()):
                raise UserError(f"{_OPTIONS_KEY} gives {name}={values}. It must map names to positive whole numbers.")
        return options

    def _check_against_model(self) -> None:
        try:
            self._processor([Image.new("RGB", (448, 448))], **self._options)
        except Exception as error:  # transformers checks the options' types with exceptions of huggingface_hub
            raise UserError(
                f"The image processor of {self._model.path} fails with {_OPTIONS_KEY}={self._options}: "
                f"{' '.join(str(error).split())}"
            ) from error
        if self._is_tiled:
            saved = transformers.Idefics3Processor.get_processor_dict(self._model.path)[0].get("image_seq_len")
            self._tokens_in_tile = self._tokens_in_tile or saved or self._model_tokens_in_tile
            values = {"image_seq_len": (self._tokens_in_tile, self._model_tokens_in_tile)}
        else:
            tower = self._config.vision_config
            values = {
                "patch_size": (self._setting("patch_size"), tower.patch_size),
                "merge_size": (self._setting("merge_size"), tower.spatial_merge_size),
                "temporal_patch_size": (self._setting("temporal_patch_size"), tower.temporal_patch_size),
            }
        for name, (value, needed) in values.items():
            if value != needed:
                raise UserError(
                    f"The image processor of {self._model.path} has {name}={value}, and its vision tower needs "
                    f"{needed}. Set +{_OPTIONS_KEY}.{name}={needed}."
                )

    def _patch_tokens(self, width: int, height: int) -> tuple[int, ...]:
        merge = self._setting("merge_size")
        if self._setting("do_resize"):
            count = self._processor.get_number_of_image_patches(height, width, dict(self._options)) // merge**2
        else:
            side = self.patch_size * merge
            if width % side or height % side:
                raise ValueError(f"without do_resize, each side must be a multiple of {side}")
            count = width * height // side**2
        return (self.image_token_id,) * count

    @property
    def _model_tokens_in_tile(self) -> int:
        side = self._setting("max_image_size")["longest_edge"]
        patches, scale = side // self.patch_size, self._config.scale_factor
        if patches == 0 or patches % scale:
            raise UserError(f"{_OPTIONS_KEY}.max_image_size must be a multiple of {self.patch_size * scale}.")
        return int((patches // scale) ** 2)

    def _tile_tokens(self, width: int, height: int) -> tuple[int, ...]:
        grid = self._tile_grid(width, height)
        if grid not in self._tokens_by_grid:
            processor = self._tile_processor
            images = [[Image.new("RGB", (width, height))]]
            inputs = processor(images, processor.image_token, add_special_tokens=False, **self._options)
            self._tokens_by_grid[grid] = tuple(inputs["input_ids"][0])
        return self._tokens_by_grid[grid]

    def _tile_grid(self, width: int, height: int) -> tuple[int, int]:
        """The columns and rows of tiles. `get_number_of_image_patches` rounds otherwise than the processor does."""
        if not self._setting("do_image_splitting"):
            return 1, 1
        if self._setting("do_resize"):
            from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

            size = dict(self._setting("size"))
            if "longest_edge" in size:
                blank = np.broadcast_to(np.uint8(0), (3, height, width))
                height, width = get_resize_output_image_size(blank, resolution_max_side=size["longest_edge"])
            else:
                height, width = size["height"], size["width"]
        side, ratio = self._setting("max_image_size")["longest_edge"], width / height
        tiles = math.ceil(max(width, height) / side)
        if width >= height:
            return tiles, math.ceil(int(tiles * side / ratio) / side)
        return math.ceil(int(tiles * side * ratio) / side), tiles

    @cached_property
    def _tile_processor(self) -> Any:
        """SmolVLM's own class writes the same tokens, and needs a video processor."""
        model = self._model if isinstance(self._model, ModelSettings) else ModelSettings(path=self._model.path)
        return transformers.Idefics3Processor(self._processor, open_tokenizer(model), self._tokens_in_tile)
