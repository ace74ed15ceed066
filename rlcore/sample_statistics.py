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


def paired_t_test(differences: Sequence[float]) -> float:
    """Returns the two-sided p-value of the hypothesis that the mean of `differences` is 0. It needs two of them."""
    mean = fmean(differences)
    error = standard_error(differences)
    if not error:  # all are equal, so the t statistic is undefined, and their signs are all that can be tested
        return 0.5 ** (len(differences) - 1) if mean else 1.0
    # For whole degrees of freedom, Student's distribution is a finite series (Abramowitz and Stegun, 26.7.3).
    degrees = len(differences) - 1
    angle = math.atan(abs(mean / error) / math.sqrt(degrees))
    is_odd = degrees % 2
    term = math.cos(angle) if is_odd else 1.0
    series = 0.0
    for power in range(is_odd, degrees - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    within = 2 / math.pi * (angle + math.sin(angle) * series) if is_odd else math.sin(angle) * series
    return max(1 - within, 0.0)
