"""Keeps what a worker has made of an image, so that its engine and its models do not each make it again."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from rlcore.images.processor import ImageProcessor
from rlcore.types import PromptImage

CACHE_BYTES = 2 * 2**30
_ENTRY_BYTES = 2048  # about what the Python objects of one entry take
_GRID = "image_grid_thw"

_Tensors = dict[str, Tensor]


class ImageCache:
    """Pixel values and features in host memory. The least recently used go first. Use it on the device's thread."""

    def __init__(self, processor: ImageProcessor, most_bytes: int = CACHE_BYTES) -> None:
        self._processor = processor
        self._most_bytes = most_bytes
        self._entries: OrderedDict[Hashable, _Tensors] = OrderedDict()
        self._bytes = 0

    def pixel_inputs(self, image: PromptImage, dtype: torch.dtype) -> _Tensors:
        """The arguments of a model's `get_image_features`, with the pixel values in the model's `dtype`."""

        def process() -> _Tensors:
            inputs = self._processor.pixel_inputs(image.file)
            return {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}

        return self._get(("pixels", image.digest, dtype), process)

    def grid(self, image: PromptImage, dtype: torch.dtype) -> Tensor:
        """The image's frames, rows and columns of patches: [1, 3]. It outlasts the pixel values, which are large."""
        return self._get(("grid", image.digest), lambda: {_GRID: self.pixel_inputs(image, dtype)[_GRID]})[_GRID]

    def features(self, image: PromptImage, tower: Hashable, encode: Callable[[], Tensor]) -> Tensor:
        """What `encode` gives, on the CPU. Towers with the same weights and type have the same `tower`."""
        return self._get(("features", image.digest, tower), lambda: {"features": encode().cpu()})["features"]

    def _get(self, key: Hashable, make: Callable[[], _Tensors]) -> _Tensors:
        if key in self._entries:
            self._entries.move_to_end(key)
            return self._entries[key]
        entry = make()
        self._entries[key] = entry
        self._bytes += _size(entry)
        while self._bytes > self._most_bytes:
            _, oldest = self._entries.popitem(last=False)
            self._bytes -= _size(oldest)
        return entry


def _size(entry: _Tensors) -> int:
    return _ENTRY_BYTES + sum(tensor.nbytes for tensor in entry.values())
