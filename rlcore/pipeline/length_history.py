"""Predicts how long a task's responses will be, so that an engine can order its requests and reserve room for them."""

import base64
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from rlcore.checkpoint import Progress
from rlcore.types import Episode, Task

_QUANTILES = 16
# A row's length is stored in one byte, on a logarithmic scale, as a multiple of its step's mean.
_AVERAGE = 128
_CODES_PER_DOUBLING = 16


class LengthHistory:
    """The lengths of the last step's responses, and how each row of the data compared when it was last trained on.

    Checkpoints keep it, so a resumed run batches its requests as the uninterrupted one does.
    """

    def __init__(self, start: Progress) -> None:
        self._quantiles = start.length_quantiles
        self._codes = bytearray()  # by `Task.index`
        if start.relative_lengths:
            self._codes += zlib.decompress(base64.b64decode(start.relative_lengths))

    def expected(self, task: Task) -> tuple[int, ...]:
        """Equally likely lengths of one turn of the task. There are none before the first step.

        A few responses say little about the next ones, so a row's own lengths count only by their square root.
        """
        code = self._codes[task.index] if task.index < len(self._codes) else _AVERAGE
        scale = math.sqrt(2 ** ((code - _AVERAGE) / _CODES_PER_DOUBLING))
        return tuple(math.ceil(scale * length) for length in self._quantiles)

    def record(self, episodes: Iterable[Episode]) -> None:
        """Takes one step's episodes."""
        by_row = defaultdict(list)
        for episode in episodes:
            if episode.sampled_ids:
                policy_turns = max(episode.num_turns // 2, 1)
                by_row[episode.task.index].append(math.ceil(len(episode.sampled_ids) / policy_turns))
        lengths = sorted(length for own in by_row.values() for length in own)
        if not lengths:
            return
        self._quantiles = [lengths[(part * len(lengths) - 1) // _QUANTILES] for part in range(1, _QUANTILES + 1)]
        self._codes += bytes([_AVERAGE]) * max(max(by_row) + 1 - len(self._codes), 0)
        mean = fmean(lengths)
        for row, own in by_row.items():
            code = _AVERAGE + round(_CODES_PER_DOUBLING * math.log2(fmean(own) / mean))
            self._codes[row] = min(max(code, 0), 255)

    def state(self) -> dict[str, Any]:
        """As fields of `Progress`."""
        packed = base64.b64encode(zlib.compress(self._codes, level=1)).decode()
        return {"length_quantiles": self._quantiles, "relative_lengths": packed}
