"""Makes the pixel values of a request's images in the engine's server, with the processor that the trainer uses.

So the engine sees the trainer's pixels and the driver's tokens. Its own processor would resize with another library.
"""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from rlcore.errors import UserError
from rlcore.images.processor import ImageProcessor
from rlcore.pretrained import open_config
from rlcore.settings.schema.roles import ModelSettings
from rlcore.types import ImageUse, PromptImage, Request

_THREADS = 4  # Pillow and numpy release the GIL
_RECENT_IMAGES = 32  # which are kept after their requests end, for the rest of a group or an episode's next turn


@dataclass(frozen=True)
class ProcessedImage:
    """An image at its place in one request."""

    digest: str
    start: int
    is_placeholder: Tensor  # [tokens of the image], false for the markers between tiles
    processing: "asyncio.Future[dict[str, Tensor]]"  # done. While a request holds it, others with the image share it

    @property
    def pixel_inputs(self) -> dict[str, Tensor]:
        return self.processing.result()


class RequestImages:
    """Decodes and processes each image once, however many requests have it, and never on the event loop."""

    def __init__(self, model: ModelSettings, use: ImageUse, dtype: torch.dtype) -> None:
        self._processor = ImageProcessor(model, use.processor_options)
        self._config = open_config(model)
        self._dtype = dtype
        self._threads = ThreadPoolExecutor(_THREADS, "images")
        self._by_digest: WeakValueDictionary[str, asyncio.Future[dict[str, Tensor]]] = WeakValueDictionary()
        self._recent: deque[object] = deque(maxlen=_RECENT_IMAGES)

    async def process(self, request: Request) -> list[ProcessedImage]:
        """Raises unless the request has one placeholder for each of the vision tower's outputs, and no other."""
        is_placeholder = torch.tensor(request.prompt_ids) == self._processor.image_token_id
        images = [
            ProcessedImage(image.digest, image.start, is_placeholder[image.start : image.end], self._start(image))
            for image in request.images
        ]
        if images:  # unlike awaiting them, this cancels no work that other requests wait for
            await asyncio.wait([image.processing for image in images])
        counts = [int(image.is_placeholder.sum()) for image in images]
        for number, (image, count) in enumerate(zip(images, counts, strict=True), 1):
            outputs = _tower_outputs(image.pixel_inputs, self._config)
            if outputs != count:
                raise UserError(
                    f"The vision tower makes {outputs} tokens of image {number} of a prompt, which has {count} "
                    "placeholders for it.\nCheck data.mm_processor_kwargs, and that the processor's files are this "
                    "model's."
                )
        if sum(counts) != is_placeholder.sum():
            raise ValueError(f"Request {request.id} has an image placeholder that belongs to none of its images.")
        return images

    def _start(self, image: PromptImage) -> "asyncio.Future[dict[str, Tensor]]":
        processing = self._by_digest.get(image.digest)
        if processing is None:
            processing = asyncio.wrap_future(self._threads.submit(self._pixel_inputs, image.file))
            self._by_digest[image.digest] = processing
            self._recent.append(processing)
        return processing

    def _pixel_inputs(self, file: bytes) -> dict[str, Tensor]:
        inputs = self._processor.pixel_inputs(file)
        return inputs | {"pixel_values": inputs["pixel_values"].to(self._dtype)}


def _tower_outputs(pixel_inputs: dict[str, Tensor], config: Any) -> int:
    """How many embeddings the vision tower makes of an image. vLLM would drop any that have no placeholder."""
    if "image_grid_thw" in pixel_inputs:
        return int(pixel_inputs["image_grid_thw"].prod() // config.vision_config.spatial_merge_size**2)
    _, tiles, _, height, width = pixel_inputs["pixel_values"].shape
    side = config.vision_config.patch_size * config.scale_factor
    return int(tiles * (height // side) * (width // side))
