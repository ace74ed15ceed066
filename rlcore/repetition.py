"""Tells from its token ids whether a response has run into a loop."""

from array import array
from collections.abc import Sequence

_SHORTEST, _TAIL, _RUN = 12, 64, 4
_PASSAGE, _TIMES = 32, 3


def loops(token_ids: Sequence[int]) -> bool:
    """A short loop fills the end with runs that it has had. A long one ends in a passage that it has said twice."""
    if len(token_ids) < _SHORTEST:
        return False
    tail = token_ids[-_TAIL:]
    runs = list(zip(*(tail[start:] for start in range(_RUN)), strict=False))
    if 2 * len(set(runs)) < len(runs):
        return True
    if len(token_ids) < _PASSAGE * _TIMES:
        return False
    whole = array("i", token_ids)
    return whole.tobytes().count(whole[-_PASSAGE - 1 : -1].tobytes()) >= _TIMES  # the last may be a stop token
