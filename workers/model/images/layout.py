"""Says, for each token of a pass, which part of which image it stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from rlcore.batching.packing import PADDING
from rlcore.types import PromptImage

TEXT = -1


@dataclass(frozen=True)
class ImageLayout:
    """It is made for whole sequences, on the CPU. A pass then selects its tokens, in any order and from any of them."""

    images: list[PromptImage]
    placeholder_counts: list[int]  # of each image
    image_numbers: Tensor  # [tokens], an index into `images` for a placeholder, and `TEXT` for any other token
    feature_rows: Tensor  # [tokens], which of its image's placeholders a token is
    positions: Tensor  # [axes, tokens]. M-RoPE has three axes: time, height and width. Other models have one

    @classmethod
    def join(cls, layouts: Sequence[Self]) -> Self:
        """Lays the tokens of `layouts` end to end."""
        images: list[PromptImage] = []
        numbers = []
        for layout in layouts:
            numbers.append(torch.where(layout.image_numbers == TEXT, TEXT, layout.image_numbers + len(images)))
            images += layout.images
        return cls(
            images=images,
            placeholder_counts=[count for layout in layouts for count in layout.placeholder_counts],
            image_numbers=torch.cat(numbers),
            feature_rows=torch.cat([layout.feature_rows for layout in layouts]),
            positions=torch.cat([layout.positions for layout in layouts], dim=1),
        )

    def select(self, tokens: Tensor) -> Self:
        """Keeps the tokens with the indices `tokens` [n]. An index of `PADDING` gives a text token at position 0."""
        is_padding = tokens == PADDING
        return replace(
            self,
            image_numbers=self.image_numbers[tokens].masked_fill(is_padding, TEXT),
            feature_rows=self.feature_rows[tokens],
            positions=self.positions[:, tokens].masked_fill(is_padding, 0),
        )
