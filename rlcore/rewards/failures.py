"""What a failed grade counts for, and which samples a failure keeps out of training."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from rlcore.rewards.grades import NoGrades
from rlcore.secrets.redaction import redact
from rlcore.types import Episode, Grade

# The parts of a reward that say whether an answer was right. Left out for a failure, their means would be too high.
_ACCURACY_PARTS = ("acc", "accuracy")


def final_grade(episode: Episode, from_function: Grade | None) -> Grade:
    """The episode's own grade, or else the reward function's, to which an environment's reward is added as in TRL."""
    grade = from_function or episode.grade
    reward = episode.agent.environment_reward if episode.agent else None
    if from_function and reward is not None and not grade.error:
        grade = replace(grade, score=grade.score + reward, parts=grade.parts | {"environment": reward}, applies=True)
    # A reward's error or strings may quote its key, and they are saved with the sample.
    texts = {name: redact(text) for name, text in grade.texts.items()}
    return replace(grade, error=grade.error and redact(grade.error), texts=texts)


def require_a_grade(episodes: Sequence[Episode]) -> None:
    """Raises `NoGrades` if the reward failed on every sample. A greedy baseline is not a sample."""
    samples = [episode for episode in episodes if not episode.greedy]
    if samples and all(sample.has_failed for sample in samples):
        raise NoGrades(f"All {len(samples)} episodes failed. On the first, {samples[0].grade.error}")
    if samples and all(sample.grade.error for sample in samples):
        raise NoGrades(
            f"The reward function failed on all {len(samples)} samples. On the first, {samples[0].grade.error}"
        )


def settle_failures(episodes: Sequence[Episode], failure_score: float | None = None) -> list[Episode]:
    """Gives each failed grade an accuracy of 0 and `failure_score`.

    Without a `failure_score` it gets the lower of 0 and its data source's lowest score, so that a failure never
    pays more than an answer that was graded.
    """
    require_a_grade(episodes)
    graded = defaultdict(list)
    for episode in episodes:
        if not episode.grade.error:
            graded[episode.task.data_source].append(episode.grade)
    worst = {source: _worst_of(grades) for source, grades in graded.items()}

    def settle(episode: Episode) -> Episode:
        grade = episode.grade
        stand_in = worst.get(episode.task.data_source, Grade(0.0))
        if failure_score is not None:
            score = failure_score
        elif math.isnan(grade.score):
            score = stand_in.score
        else:  # a built-in reward has scored it as an unparsable answer
            score = min(grade.score, stand_in.score)
        return replace(episode, grade=replace(grade, score=score, parts=grade.parts | stand_in.parts))

    return [settle(episode) if episode.grade.error else episode for episode in episodes]


def part_values(episodes: Sequence[Episode]) -> dict[str, list[float]]:
    """Each part of the reward, and `score`, with a value for each episode. NaN marks an episode that lacks the part.

    A failed grade gets the lower of 0 and the part's lowest value, so that a failure never pays.
    """
    own = [episode.grade.parts | {"score": episode.grade.score} for episode in episodes]
    values = {}
    for name in dict.fromkeys(name for parts in own for name in parts):
        worst = min(0.0, *(parts[name] for parts in own if name in parts))
        values[name] = [
            parts.get(name, worst if episode.grade.error else math.nan)
            for parts, episode in zip(own, episodes, strict=True)
        ]
    return values


def failure_share(episodes: Sequence[Episode]) -> float:
    return fmean(episode.grade.error is not None for episode in episodes)


def ungraded_sources(episodes: Sequence[Episode]) -> dict[str, str]:
    """The data sources whose every sample failed to be graded, each with one cause."""
    samples = [episode for episode in episodes if not episode.greedy]
    graded = {sample.task.data_source for sample in samples if not sample.grade.error}
    return {s.task.data_source: str(s.grade.error) for s in samples if s.task.data_source not in graded}


def _worst_of(grades: Sequence[Grade]) -> Grade:
    """A grade that is no better than any of `grades`, and no better than 0."""
    parts = {}
    for name in _ACCURACY_PARTS:
        if values := [grade.parts[name] for grade in grades if name in grade.parts]:
            parts[name] = 0.0 if name == "acc" else min(0.0, *values)
    return Grade(min(0.0, *(grade.score for grade in grades)), parts)
