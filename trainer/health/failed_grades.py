"""Reports failed grades: as a finding, and beside each reward that is shown."""

from collections.abc import Iterator

from rlcore.settings.schema import Settings
from trainer.health.curves import FAILURE_SHARE, HELD_OUT_FAILURE_SHARE, MOST_FAILURES, Curves
from trainer.health.finding import Finding

_REMEDY = "log.txt has the errors. Fix the reward, or have it return a score for an answer that it cannot read."


def failed_grades(curves: Curves, _: Settings) -> Iterator[Finding]:
    if (share := curves.latest.get(FAILURE_SHARE, 0)) > MOST_FAILURES:
        message = (
            f"the reward failed on {share:.1%} of the step's samples. They got reward.failure_score, so the model "
            f"learns to avoid whatever makes the reward fail, and the mean reward may understate it. {_REMEDY}"
        )
        yield Finding(step=curves.step, kind="failed_grades", subject="training", message=message)
    if (share := curves.latest.get(HELD_OUT_FAILURE_SHARE, 0)) > MOST_FAILURES:
        message = (
            f"the reward failed on {share:.1%} of a held-out data source's samples. A validation with over "
            f"{MOST_FAILURES:.0%} of failures can be neither the best nor a collapse. {_REMEDY}"
        )
        yield Finding(step=curves.step, kind="failed_grades", subject="validation", message=message)


def percent(share: float) -> str:
    """Formats a nonzero share as a percentage of at least 0.1%, so that it never reads as 0."""
    return f"{max(share, 0.001):.1%}"


def beside_reward(share: float) -> str:
    """Returns the note on failed grades to print after a reward, or an empty string if `share` is 0."""
    return f" (failed grades {percent(share)})" if share else ""
