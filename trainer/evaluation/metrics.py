"""Validation metrics for each data source, under verl's names."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from statistics import fmean, pstdev

from rlcore.rewards.failures import failure_share
from rlcore.sample_statistics import best_of, majority, standard_error, worst_of
from rlcore.types import Episode, Grade, Metrics
from trainer.evaluation.best_model import HeldOutScore
from trainer.health.curves import MOST_FAILURES
from trainer.observability.agent_metrics import agent_metrics
from trainer.observability.metrics import grader_errors, part_means, truncated_share


def validation_metrics(episodes: Sequence[Episode]) -> Metrics:
    """Returns the `val-core/` and `val-aux/` metrics. Each prompt must have the same number of consecutive episodes."""
    of_agents = agent_metrics(episodes)
    metrics = {f"val-aux/{name}": value for name, value in of_agents.items() if not name.startswith("timing_s/")}
    for source, count in Counter(
        group[0].task.data_source for group in _groups(episodes) if not _is_scored(group)
    ).items():
        metrics[f"val-aux/{source}/reward/unscored_prompts"] = count
    return metrics | {
        f"val-{'core' if is_core else 'aux'}/{source}/{name}": value
        for source, source_episodes in by_source(episodes).items()
        for name, value, is_core in _source_metrics(source_episodes)
    }


def held_out_score(step: int, episodes: Sequence[Episode]) -> HeldOutScore | None:
    """Returns the mean reward, with equal weight on each data source. None if too many of a source's grades failed."""
    sources = by_source(episodes).values()
    most_failures = max(map(failure_share, sources), default=0)
    if not sources or most_failures > MOST_FAILURES:
        return None
    means = [fmean(fmean(grade.score for grade in group) for group in _grades_by_prompt(source)) for source in sources]
    return HeldOutScore(step=step, value=fmean(means), failure_share=most_failures)


def by_source(episodes: Sequence[Episode]) -> dict[str, list[Episode]]:
    """The episodes of each data source, without the prompts to which no reward applies."""
    sources = defaultdict(list)
    for group in filter(_is_scored, _groups(episodes)):
        sources[group[0].task.data_source].extend(group)
    return sources


def prompt_values(source_episodes: Sequence[Episode]) -> dict[str, list[list[float]]]:
    """The `reward` of each prompt's samples, and their `acc` if the reward gives one."""
    groups = _grades_by_prompt(source_episodes)
    series = {"reward": [[grade.score for grade in group] for group in groups]}
    if any("acc" in episode.grade.parts for episode in source_episodes):
        series["acc"] = [[_accuracy_among_others(grade) for grade in group] for group in groups]
    return series


def names_answer(grade: Grade) -> bool:
    """Whether the reward says what the response's answer is, or that it has none."""
    return grade.answer is not None or "wrong_format" in grade.parts


def _groups(episodes: Sequence[Episode]) -> Iterator[list[Episode]]:
    return (list(group) for _, group in groupby(episodes, attrgetter("group", "task.data_source")))


def _is_scored(group: Sequence[Episode]) -> bool:
    return any(episode.grade.applies for episode in group)


def _grades_by_prompt(episodes: Sequence[Episode]) -> list[list[Grade]]:
    return [[episode.grade for episode in group] for group in _groups(episodes)]


def _accuracy_among_others(grade: Grade) -> float:
    """Returns a grade's `acc`. If it has none while other grades do, returns its score clamped to [0, 1]."""
    return grade.accuracy if "acc" in grade.parts else min(max(grade.accuracy, 0.0), 1.0)


def _source_metrics(source_episodes: list[Episode]) -> Iterator[tuple[str, float, bool]]:
    """Yields (name, value, is_core) for one data source. Core metrics are those that verl puts under `val-core/`."""
    yield "reward/errors", grader_errors(source_episodes), False
    yield "reward/error_share", failure_share(source_episodes), False
    if grader_errors(source_episodes) == len(source_episodes):  # every score is only the failure score
        return
    groups = _grades_by_prompt(source_episodes)
    n = len(groups[0])
    parts = part_means(source_episodes)
    sizes = [k for k in range(2, n + 1) if k == n or k.bit_count() == 1]
    has_answers = any(names_answer(episode.grade) for episode in source_episodes)

    series = prompt_values(source_episodes)
    main_metric = "acc" if "acc" in series else "reward"
    for name, values in series.items():
        means = list(map(fmean, values))
        yield f"{name}/mean@{n}", fmean(means), True
        if name != main_metric:  # verl logs it under val-aux/
            yield f"{name}/mean@{n}", fmean(means), False
        if len(groups) > 1:
            yield f"{name}/stderr@{n}", standard_error(means), False
        if n > 1:
            yield f"{name}/std@{n}", fmean(map(pstdev, values)), False
        if n > 1 and has_answers:
            answers = ([grade.answer for grade in group] for group in groups)
            votes = list(map(majority, values, answers))
            yield f"{name}/maj@{n}/mean", fmean(votes), name == main_metric
            if len(groups) > 1:
                yield f"{name}/maj@{n}/stderr", standard_error(votes), False
        for k in sizes:
            is_core = name == main_metric and k == n
            yield f"{name}/best@{k}/mean", fmean(best_of(group, k) for group in values), is_core
            yield f"{name}/worst@{k}/mean", fmean(worst_of(group, k) for group in values), False
    passes = [[float(grade.accuracy >= 1) for grade in group] for group in groups]
    for k in sizes:
        chances = [best_of(group, k) for group in passes]
        yield f"{main_metric}/pass@{k}", fmean(chances), k == n
        if len(groups) > 1:
            yield f"{main_metric}/pass@{k}/stderr", standard_error(chances), False

    for name, mean in parts.items():
        if name not in series:
            yield f"{name}/mean@{n}", mean, False
    if lengths := [episode.length for episode in source_episodes if episode.length is not None]:
        yield f"response_length/mean@{n}", fmean(lengths), False
        yield f"cut_off/mean@{n}", truncated_share(source_episodes), False
