"""Figures that describe a validation, for each data source, under verl's names."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from statistics import fmean, pstdev

from rlcore.rewards.failures import failure_share
from rlcore.sample_statistics import best_of, majority, standard_error, worst_of
from rlcore.types import Episode, Grade, Metrics
from trainer.observability.metrics import cut_off_share, grader_errors, part_means


def validation_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Every prompt has the same number of samples, which follow one another."""
    by_source = defaultdict(list)
    for episode in episodes:
        by_source[episode.task.data_source].append(episode)
    return {
        f"val-{'core' if is_core else 'aux'}/{source}/{name}": value
        for source, members in by_source.items()
        for name, value, is_core in _figures(members)
    }


def _accuracy_among_others(grade: Grade) -> float:
    """Where other results have an `acc` and this one has none, its score counts only between 0 and 1."""
    return grade.accuracy if "acc" in grade.parts else min(max(grade.accuracy, 0.0), 1.0)


def _figures(members: list[Episode]) -> Iterator[tuple[str, float, bool]]:
    """Each one's name and value, and whether it is among the few that verl calls core."""
    yield "reward/errors", grader_errors(members), False
    yield "reward/error_share", failure_share(members), False
    if grader_errors(members) == len(members):  # their scores are all stand-ins
        return
    groups = [[episode.grade for episode in group] for _, group in groupby(members, attrgetter("group"))]
    n, parts = len(groups[0]), part_means(members)
    sizes = [k for k in range(2, n + 1) if k == n or k.bit_count() == 1]
    has_answers = "wrong_format" in parts or any(episode.grade.answer is not None for episode in members)

    series = {"reward": [[grade.score for grade in group] for group in groups]}
    if "acc" in parts:
        series["acc"] = [[_accuracy_among_others(grade) for grade in group] for group in groups]
    headline = "acc" if "acc" in series else "reward"
    for name, values in series.items():
        means = list(map(fmean, values))
        yield f"{name}/mean@{n}", fmean(means), True
        if name != headline:  # where verl has it
            yield f"{name}/mean@{n}", fmean(means), False
        if len(groups) > 1:
            yield f"{name}/stderr@{n}", standard_error(means), False
        if n > 1:
            yield f"{name}/std@{n}", fmean(map(pstdev, values)), False
        if n > 1 and has_answers:
            answers = ([grade.answer for grade in group] for group in groups)
            yield f"{name}/maj@{n}/mean", fmean(map(majority, values, answers)), name == headline
        for k in sizes:
            yield f"{name}/best@{k}/mean", fmean(best_of(group, k) for group in values), name == headline and k == n
            yield f"{name}/worst@{k}/mean", fmean(worst_of(group, k) for group in values), False
    passes = [[float(grade.accuracy >= 1) for grade in group] for group in groups]
    yield from ((f"{headline}/pass@{k}", fmean(best_of(group, k) for group in passes), k == n) for k in sizes)

    yield from ((f"{name}/mean@{n}", mean, False) for name, mean in parts.items() if name not in series)
    yield f"response_length/mean@{n}", fmean(len(episode.sampled_ids) for episode in members), False
    yield f"cut_off/mean@{n}", cut_off_share(members), False
