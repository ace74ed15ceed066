"""The cache of a worker's pixel values and features."""

import torch

from rlcore.types import PromptImage
from workers.model.images.cache import ImageCache


def test_it_keeps_the_most_recently_used_features_that_fit():
    cache, encoded = ImageCache(processor=None, most_bytes=2_500_000), []

    def features(digest, tower="first"):
        def encode():
            encoded.append((digest, tower))
            return torch.full((250_000,), float(len(encoded)))

        return float(cache.features(PromptImage(b"", digest, 0, 1), tower, encode)[0])

    assert [features(digest) for digest in "abacab"] == [1, 2, 1, 3, 1, 4]
    assert features("b", "second") == 5
