"""Images for a Qwen2.5-VL model on the simulated GPU."""

import hashlib
import io
from dataclasses import replace
from functools import cache

import torch
from PIL import Image
from transformers import Qwen2_5_VLModel
from transformers.vision_utils import get_vision_position_ids

from rlcore.types import PromptImage

IMAGE_TOKEN = 151655
IMAGE_TOKENS = 1020  # 30 x 34


def read_grids_on_the_host():
    """The tower takes its windows' sizes from the grid, and a simulated tensor has no values to compute them from."""
    encode = Qwen2_5_VLModel.get_image_features

    def with_grid_on_host(self, pixel_values, image_grid_thw, **options):
        grid = image_grid_thw.cpu()
        positions = get_vision_position_ids(grid, self.visual.spatial_merge_size).to(pixel_values.device)
        return encode(self, pixel_values, grid, position_ids=positions, **options)

    Qwen2_5_VLModel.get_image_features = with_grid_on_host


def with_image(prompt_ids):
    """The ids and the images of a prompt that begins with an image of its own, if it is long enough for one."""
    if len(prompt_ids) <= IMAGE_TOKENS:
        return prompt_ids, ()
    digest = hashlib.sha256(str(prompt_ids).encode()).hexdigest()
    return [IMAGE_TOKEN] * IMAGE_TOKENS + prompt_ids[IMAGE_TOKENS:], (PromptImage(_file(), digest, 0, IMAGE_TOKENS),)


def batch_with_images(batch):
    token_ids, images = [], []
    for row, length in zip(batch.token_ids.split(batch.offsets.diff().tolist()), batch.prompt_lengths, strict=True):
        prompt_ids, own = with_image(row[:length].tolist())
        token_ids += prompt_ids + row[length:].tolist()
        images.append(own)
    return replace(batch, token_ids=torch.tensor(token_ids), images=tuple(images) if any(images) else ())


@cache
def _file():
    file = io.BytesIO()
    Image.new("RGB", (30 * 28, 34 * 28)).save(file, "PNG")
    return file.getvalue()
