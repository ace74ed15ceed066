"""The curriculum: a row whose samples keep getting the same grade is skipped in most epochs."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rlcore.data.pass_rates import PassRates
from rlcore.seeds import derive_seed
from rlcore.types import Group, Metrics

# Once a row has had this many equal samples in a row, it is drawn in one of that many epochs.
_INTERVALS = {16: 8, 8: 4, 4: 2}


@dataclass(frozen=True)
class Curriculum:
    """It goes by equal grades and not by a pass rate of 0, since partial credit can teach what is not solved yet."""

    pass_rates: PassRates

    def interval(self, row: int) -> int:
        """The number of epochs from one draw of the row to the next."""
        streak = self.pass_rates.streaks[row]
        return next((interval for least, interval in _INTERVALS.items() if streak >= least), 1)

    def skips(self, row: int, epoch: int) -> bool:
        """Each row has an offset of its own, so that the skipped rows come back spread over the epochs."""
        return (epoch + derive_seed(0, "curriculum", row)) % self.interval(row) != 0

    def metrics(self, groups: Sequence[tuple[int, Group]]) -> Metrics:
        """`groups` are all that a step sampled, each with the number of its row."""
        metrics = {"curriculum/deferred_share": float(np.mean(self.pass_rates.streaks >= min(_INTERVALS)))}
        # Among the drawn rows the mean score stays near the middle, so each also stands for those that were skipped.
        weighted = [
            (episode.grade.score, self.interval(row))
            for row, group in groups
            for episode in group
            if episode.grade.applies and not (episode.grade.error or episode.greedy)
        ]
        if weighted:
            scores, weights = zip(*weighted, strict=True)
            metrics["curriculum/score_mean"] = fmean(scores, weights)
        return metrics
