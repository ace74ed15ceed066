"""Statistics over the samples of validation prompts. All are computed exactly, with no bootstrap."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev


def standard_error(prompt_means: Sequence[float]) -> float:
    """Returns the standard error of the mean over prompts. The samples of one prompt are not independent."""
    return stdev(prompt_means) / math.sqrt(len(prompt_means))


def best_of(values: Sequence[float], k: int) -> float:
    """Returns the expected maximum of `k` values drawn without replacement. For zeros and ones, this is pass@k."""
    choices = math.comb(len(values), k)
    return math.fsum(math.comb(below, k - 1) / choices * value for below, value in enumerate(sorted(values)))


def worst_of(values: Sequence[float], k: int) -> float:
    """Returns the expected minimum of `k` values drawn without replacement."""
    return 0.0 - best_of([-value for value in values], k)


def majority(values: Sequence[float], answers: Sequence[str | None]) -> float:
    """Returns the value of the most common answer, averaged over ties. A sample with no answer does not vote."""
    votes = defaultdict(list)
    for value, answer in zip(values, answers, strict=True):
        if answer is not None:
            votes[answer].append(value)
    most = max(map(len, votes.values()), default=0)
    return fmean([fmean(voters) for voters in votes.values() if len(voters) == most] or values)
