"""Forecasts how many more pages sequences will need, so that no more of them start than the cache can finish."""

from collections.abc import Iterable

import numpy as np

from workers.rollout.native.scheduling.sequence import Sequence

_OUTCOMES = 16  # equally likely lengths for each sequence
_HORIZONS = 32  # the moments in the future at which the need is worked out


class Reservations:
    """Keeps the likely final lengths of the running sequences, by row.

    They come from `SamplingParams.expected_lengths`. A sequence that has none, or has outlived them all, is expected
    to generate as many tokens again as it has so far, and at least a page.
    """

    def __init__(self, rows: int) -> None:
        self._outlooks = np.zeros((rows, 2 + _OUTCOMES), np.int64)

    def start(self, row: int, sequence: Sequence) -> None:
        self._outlooks[row] = _outlook(sequence)

    def pages(self, rows: np.ndarray, lengths: np.ndarray, waiting: Iterable[Sequence], page_size: int) -> np.ndarray:
        """The pages to keep free for the running `rows` [rows], which have `lengths` [rows], and for newcomers.

        Returns [1 + waiting]: the most that their pages are expected to grow by, with the first 0, 1, 2, ... of
        `waiting` among them. What the sequences that end early give back is taken off.
        """
        waiting = list(waiting)
        outlooks = np.vstack([self._outlooks[rows], *map(_outlook, waiting)])
        lengths = np.append(lengths, [sequence.length for sequence in waiting]).astype(np.int64)
        growth = _expected_growth(lengths, outlooks, page_size)
        totals = np.vstack([growth[: len(rows)].sum(0), growth[len(rows) :]]).cumsum(0)
        return np.ceil(totals.max(1, initial=0)).astype(np.int64)


def common_lifetime(waiting: list[Sequence]) -> float:
    """The mean number of passes that the sequences have left, if they are so alike that they should not start together.

    Such sequences would all reach their greatest length at once, and leave half of their reservation idle on average.
    For any others it returns 0, since those that end early make room as the rest grow.
    """
    outlooks = np.array([_outlook(sequence) for sequence in waiting])
    lengths = np.array([sequence.length for sequence in waiting])
    passes_left = np.sort(np.minimum(outlooks[:, 2:], outlooks[:, 1:2]) - lengths[:, None], axis=None).clip(min=0)
    if not passes_left.any():
        return 0
    survival = np.linspace(1, 0, len(passes_left), endpoint=False)
    peak_if_together = (survival * passes_left).max()
    mean_if_staggered = (passes_left**2).sum() / 2 / passes_left.sum()
    return float(passes_left.mean()) if peak_if_together > mean_if_staggered else 0


def _outlook(sequence: Sequence) -> list[int]:
    """The sequence's prompt length, its greatest length, and its likely final lengths."""
    expected = sorted(sequence.sampling.expected_lengths) or [0]
    responses = [expected[((outcome + 1) * len(expected) - 1) // _OUTCOMES] for outcome in range(_OUTCOMES)]
    return [sequence.prompt_length, sequence.max_length, *(sequence.prompt_length + tokens for tokens in responses)]


def _expected_growth(lengths: np.ndarray, outlooks: np.ndarray, page_size: int) -> np.ndarray:
    """By how many pages each sequence of `lengths` [sequences] will have grown at some horizons: [sequences, horizons].

    The full pages of its prompt are taken to stay, because others may share them.
    """
    prompts, max_lengths, finals = outlooks[:, :1], outlooks[:, 1:2], outlooks[:, 2:]
    lengths = lengths[:, None]
    has_outlived = finals[:, -1:] <= lengths
    finals = np.where(has_outlived, lengths + np.maximum(lengths - prompts, page_size + 1), finals)
    passes_left = np.maximum(np.minimum(finals, max_lengths) - lengths, 0)

    # The need is greatest just before some sequence ends.
    endings = np.flatnonzero(np.bincount(passes_left.ravel())[1:]) + 1
    horizons = endings[:: -max(-(-len(endings) // _HORIZONS), 1)]
    still_possible = np.maximum((passes_left > 0).sum(1, keepdims=True), 1)
    survival = (passes_left[:, :, None] >= horizons).sum(1) / still_possible

    prompt_pages = prompts // page_size
    pages_now = -(-lengths // page_size) - prompt_pages
    pages_then = -(-(lengths + horizons - 1) // page_size) - prompt_pages
    return survival * pages_then - pages_now
