"""How often each training row has been solved."""

from collections.abc import Iterable
from typing import Self

import numpy as np

from rlcore.errors import UserError
from rlcore.types import Group

# Checkpoints hold these records as they are, so a change needs a new file name there.
_RECORD = np.dtype(
    [
        ("samples", "<u2"),
        ("solved", "<u2"),
        ("recent_pass_rate", "<f2"),
        ("last_accuracy", "<f2"),
        ("streak", "u1"),  # how many of the latest samples, in whole groups, had `last_accuracy`
    ]
)
_MOST_SAMPLES = 2**16 - 1
_LONGEST_STREAK = 2**8 - 1
_LARGEST_ACCURACY = float(np.finfo(np.float16).max)
_RECENT_SAMPLES = 16


class PassRates:
    """A record of nine bytes for each training row. It never changes, so a checkpoint can be written from it later.

    A sample is solved if its `acc`, or else its score, is at least 1, as for a validation's pass@k.
    """

    def __init__(self, rows: int, stored: bytes = b"") -> None:
        """Without `stored`, no row has been sampled."""
        self.stored = stored or bytes(rows * _RECORD.itemsize)
        if len(self.stored) != rows * _RECORD.itemsize:
            raise UserError(f"The checkpoint's pass rates are not those of {rows:,} rows. Resume from another.")
        self._records = np.frombuffer(self.stored, _RECORD)
        self.samples = self._records["samples"]  # [rows], as are the next three
        self.solved = self._records["solved"]
        self.recent = self._records["recent_pass_rate"]
        self.streaks = self._records["streak"]

    def after(self, groups: Iterable[tuple[int, Group]]) -> Self:
        """Returns the rates with these groups counted, in order. Each comes with the number of its row.

        A sample whose grade failed, or to which no reward applies, says nothing about its row and is left out.
        """
        stored = bytearray(self.stored)
        records = np.frombuffer(stored, _RECORD)
        for row, group in groups:
            grades = [episode.grade for episode in group if episode.grade.applies and not episode.grade.error]
            if grades:
                records[row] = _updated(records[row].item(), [grade.accuracy for grade in grades])
        return type(self)(len(records), bytes(stored))


def _updated(record: tuple[int, int, float, float, int], accuracies: list[float]) -> tuple[int, int, float, float, int]:
    samples, solved, recent, last_accuracy, streak = record
    count = len(accuracies)
    passes = sum(accuracy >= 1 for accuracy in accuracies)
    samples += count
    solved += passes
    recent += min(count / min(samples, _RECENT_SAMPLES), 1) * (passes / count - recent)
    while samples > _MOST_SAMPLES:  # rounding up keeps a row that was once solved among the solved
        samples = (samples + 1) // 2
        solved = (solved + 1) // 2
    accuracy = float(np.float16(max(-_LARGEST_ACCURACY, min(accuracies[-1], _LARGEST_ACCURACY))))
    if len(set(accuracies)) > 1:
        streak = 0
    elif accuracy == last_accuracy:
        streak += count
    else:
        streak = count
    return samples, solved, recent, accuracy, min(streak, _LONGEST_STREAK)
