"""What the native engine's passes need for images: features in a prefill, and shifted positions in decoding."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rlcore.batching.packing import PADDING
from rlcore.errors import UserError
from workers.memory.transfers import upload
from workers.model.images.encoder import ImageEncoder
from workers.model.images.layout import TEXT, ImageLayout
from workers.rollout.native.scheduling.sequence import Sequence
from workers.rollout.native.scheduling.step import Prefill, Step


class EngineImages:
    """An image is encoded only if a prefill has its tokens, so a group that shares a prefill shares that too."""

    def __init__(self, encoder: ImageEncoder, max_sequences: int, device: torch.device) -> None:
        self.encoder = encoder
        self._device = device
        # Under M-RoPE an image takes fewer positions than it has tokens. CUDA graphs hold this tensor's address.
        self._position_offsets = torch.zeros(max_sequences + 1, dtype=torch.int64, device=device)

    def prefill_arguments(self, prefills: list[Prefill], token_count: int) -> dict[str, Any]:
        """The model's further arguments for a pass over `prefills`, which is padded to `token_count` tokens."""
        if not any(prefill.sequence.request.images for prefill in prefills):
            return {}
        layout = ImageLayout.join(
            [self._lay_out(each.sequence).select(torch.arange(each.start, len(each.slots))) for each in prefills]
        )
        real_count = len(layout.image_numbers)
        layout = layout.select(F.pad(torch.arange(real_count), (0, token_count - real_count), value=PADDING))
        return self.encoder.model_arguments(layout, rows=1, device=self._device)

    def prepare(self, step: Step) -> None:
        """Tells the device the position offset of each sequence that has taken a row."""
        if new_rows := step.decode.new_rows:
            columns = [list(new_rows), list(map(self._position_offset, new_rows.values()))]
            rows, offsets = upload(np.array(columns, np.int64), self._device).unbind()
            self._position_offsets.scatter_(0, rows, offsets)

    def position_offsets(self, rows: Tensor) -> Tensor:
        """What a decode pass adds to the index of each token of `rows` [tokens] to get its position: [tokens]."""
        return self._position_offsets.index_select(0, rows)

    def _position_offset(self, sequence: Sequence) -> int:
        if not sequence.request.images:
            return 0
        if sequence.position_offset is None:
            layout = self._lay_out(sequence)
            if layout.image_numbers[-1] != TEXT:  # a decode pass feeds that token in, and takes no features
                raise UserError("A prompt ends inside an image. Put some text after the image.")
            sequence.position_offset = int(layout.positions[0, -1]) - (sequence.length - 1)
        return sequence.position_offset

    def _lay_out(self, sequence: Sequence) -> ImageLayout:
        return self.encoder.lay_out(torch.from_numpy(sequence.tokens), sequence.request.images)
