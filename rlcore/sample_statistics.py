"""What the samples of held-out prompts say of a model. Each is exact: nothing is resampled."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev


def standard_error(prompt_means: Sequence[float]) -> float:
    """Of their mean. Prompts are the units, since the samples of one are not independent."""
    return stdev(prompt_means) / math.sqrt(len(prompt_means))


def best_of(values: Sequence[float], k: int) -> float:
    """The mean, over every choice of `k` values, of the largest. Of zeros and ones, that is pass@k."""
    choices = math.comb(len(values), k)
    return math.fsum(math.comb(below, k - 1) / choices * value for below, value in enumerate(sorted(values)))


def worst_of(values: Sequence[float], k: int) -> float:
    return 0.0 - best_of([-value for value in values], k)


def majority(values: Sequence[float], answers: Sequence[str | None]) -> float:
    """The value of the commonest answer, or the mean over those that tie. A sample with no answer has no vote."""
    votes = defaultdict(list)
    for value, answer in zip(values, answers, strict=True):
        if answer is not None:
            votes[answer].append(value)
    most = max(map(len, votes.values()), default=0)
    return fmean([fmean(voters) for voters in votes.values() if len(voters) == most] or values)
