"""Figures that describe a set of trajectories, under verl's names."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from rlcore.types import Metrics, Trajectory


def sample_metrics(trajectories: Sequence[Trajectory]) -> Metrics:
    series: dict[str, list[float]] = {
        "critic/score": [t.grade.score for t in trajectories],
        "prompt_length": [len(t.prompt.token_ids) for t in trajectories],
        "response_length": [len(t.completion.token_ids) for t in trajectories],
    }
    metrics: Metrics = {}
    for name, values in series.items():
        metrics |= {f"{name}/mean": fmean(values), f"{name}/max": max(values), f"{name}/min": min(values)}
    metrics |= {f"reward/{name}/mean": mean for name, mean in _part_means(trajectories).items()}
    return metrics | {
        "response_length/clip_ratio": fmean(t.completion.finish_reason == "length" for t in trajectories),
        "reward/errors": _errors(trajectories),
        "perf/total_num_tokens": sum(series["prompt_length"]) + sum(series["response_length"]),
    }


def validation_metrics(trajectories: Sequence[Trajectory]) -> Metrics:
    by_source = defaultdict(list)
    for trajectory in trajectories:
        by_source[trajectory.prompt.data_source].append(trajectory)
    metrics: Metrics = {}
    for source, members in by_source.items():
        metrics[f"val-core/{source}/reward/mean@1"] = fmean(t.grade.score for t in members)
        metrics |= {f"val-aux/{source}/{name}/mean@1": mean for name, mean in _part_means(members).items()}
        metrics[f"val-aux/{source}/reward/errors"] = _errors(members)
    return metrics


def _part_means(trajectories: Sequence[Trajectory]) -> Metrics:
    """Each over the samples that have the part."""
    parts = defaultdict(list)
    for trajectory in trajectories:
        for name, value in trajectory.grade.parts.items():
            parts[name].append(value)
    return {name: fmean(values) for name, values in parts.items()}


def _errors(trajectories: Sequence[Trajectory]) -> int:
    return sum(t.grade.error is not None for t in trajectories)
