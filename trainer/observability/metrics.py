"""Figures that describe a training step, under verl's names."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from rlcore.batching.batch import Batch
from rlcore.repetition import loops
from rlcore.rewards.failures import failure_share
from rlcore.settings.names import GROUP_ESTIMATORS
from rlcore.settings.schema import Settings
from rlcore.types import Metrics, Trajectory
from trainer.health.curves import FAILURE_SHARE, REPEATING, TIED
from trainer.rollout.experience import Samples


def sample_metrics(samples: Samples) -> Metrics:
    if not (trajectories := samples.reported):
        return samples.metrics
    series: dict[str, Sequence[float]] = {
        "critic/score": [t.grade.score for t in trajectories],
        "critic/greedy_score": [t.grade.score for t in samples.greedy],
        "prompt_length": [len(t.prompt.token_ids) for t in trajectories],
        "response_length": [len(t.completion.token_ids) for t in trajectories],
    }
    metrics = {FAILURE_SHARE: failure_share(trajectories)} | samples.metrics  # a group filter counts all that it drew
    for name, values in series.items():
        metrics |= spread(name, torch.tensor(values, dtype=torch.float64))
    metrics |= {f"reward/{name}/mean": mean for name, mean in part_means(trajectories).items()}
    return metrics | {
        "response_length/clip_ratio": cut_off_share(trajectories),
        "reward/errors": grader_errors([*trajectories, *samples.greedy]),
        "reward/ungraded_samples": len(samples.ungraded),
        "perf/total_num_tokens": sum(series["prompt_length"]) + sum(series["response_length"]),
    }


def health_metrics(samples: Samples, settings: Settings) -> Metrics:
    """What the detectors need of the samples. A tie matters only where a group's rewards are compared."""
    if not samples.trained:
        return {}
    metrics = {REPEATING: fmean(loops(t.completion.token_ids) for t in samples.trained)}
    compares = settings.algorithm.adv_estimator in GROUP_ESTIMATORS and settings.actor_rollout_ref.rollout.n > 1
    if compares or samples.greedy:
        scores = defaultdict(set)
        for trajectory in (*samples.trained, *samples.greedy):
            scores[trajectory.group].add(trajectory.grade.score)
        metrics[TIED] = fmean(len(distinct) == 1 for distinct in scores.values())
    return metrics


def critic_metrics(batch: Batch) -> Metrics:
    """Of the values from before the step's updates."""
    values, returns = (batch.columns[name][batch.loss_mask] for name in ("values", "returns"))
    metrics = spread("critic/values", values) | spread("critic/returns", returns)
    if len(values) > 1:
        metrics["critic/vf_explained_var"] = float(1 - (returns - values).var() / (returns.var() + 1e-5))
    return metrics


def spread(name: str, values: Tensor) -> Metrics:
    """Of `values` [any], if there are some."""
    return {f"{name}/{figure}": float(getattr(values, figure)()) for figure in ("mean", "max", "min") if len(values)}


def part_means(trajectories: Sequence[Trajectory]) -> Metrics:
    """Each over the samples that have the part."""
    parts = defaultdict(list)
    for trajectory in trajectories:
        for name, value in trajectory.grade.parts.items():
            parts[name].append(value)
    return {name: fmean(values) for name, values in parts.items()}


def cut_off_share(trajectories: Sequence[Trajectory]) -> float:
    return fmean(t.cut_off for t in trajectories)


def grader_errors(trajectories: Sequence[Trajectory]) -> int:
    return sum(t.grade.error is not None for t in trajectories)
