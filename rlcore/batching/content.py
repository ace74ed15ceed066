"""Ids that tell two sequences apart by their images too, for whatever shares or caches a prefix."""

import numpy as np

from rlcore.types import Images

_DIGITS = 15  # of an image's digest. They fit in an int64


def content_ids(token_ids: np.ndarray, images: Images) -> np.ndarray:
    """A copy of `token_ids` [tokens] in which each image's tokens are a negative number that stands for that image.

    All images of one size have the same token ids. Two sequences whose content ids begin alike have the same keys and
    values that far.
    """
    ids = token_ids.astype(np.int64)
    for image in images:
        ids[image.start : image.end] = -1 - int(image.digest[:_DIGITS], 16)
    return ids
