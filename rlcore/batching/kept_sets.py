"""The tokens that top-k and top-p left for the sampler to draw from, at each position of a response."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np

from rlcore.types import MOST_KEPT_IDS


@dataclass(frozen=True, eq=False)
class KeptSets:
    """One set of token ids for each token, laid end to end. It takes 2 bytes a token, and 4 for each id.

    A size of 0 stands for the whole vocabulary: the token was not sampled, or its set was too large to record.
    """

    sizes: np.ndarray  # [tokens], int16
    ids: np.ndarray  # [sum of sizes], int32, in any order within a set

    @classmethod
    def unrecorded(cls, tokens: int) -> Self:
        return cls(np.zeros(tokens, np.int16), np.zeros(0, np.int32))

    @classmethod
    def from_lists(cls, sets: Sequence[Sequence[int]]) -> Self:
        recorded = [ids if len(ids) <= MOST_KEPT_IDS else () for ids in sets]
        return cls(np.array(list(map(len, recorded)), np.int16), np.fromiter(chain.from_iterable(recorded), np.int32))

    @classmethod
    def join(cls, parts: Sequence["KeptSets"]) -> Self:
        parts = [cls.unrecorded(0), *parts]
        return cls(np.concatenate([part.sizes for part in parts]), np.concatenate([part.ids for part in parts]))

    def __len__(self) -> int:
        return len(self.sizes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeptSets) and self.to_lists() == other.to_lists()

    @property
    def nbytes(self) -> int:
        return self.sizes.nbytes + self.ids.nbytes

    def to_lists(self) -> list[list[int]]:
        """Each token's set, sorted."""
        return [sorted(self.ids[start:end].tolist()) for start, end in zip(*self._bounds(), strict=True)]

    def head(self, tokens: int) -> Self:
        """The sets of the first `tokens` tokens."""
        return self.runs([(0, min(tokens, len(self)))])

    def runs(self, bounds: Sequence[tuple[int, int]]) -> Self:
        """The sets of the tokens from each start up to its end, in the order of `bounds`."""
        offsets = np.concatenate([[0], self.sizes.cumsum(dtype=np.int64)])
        return self.join(
            [KeptSets(self.sizes[start:end], self.ids[offsets[start] : offsets[end]]) for start, end in bounds]
        )

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each set starts and ends in `ids`, each [tokens]."""
        ends = self.sizes.cumsum(dtype=np.int64)
        return ends - self.sizes, ends
