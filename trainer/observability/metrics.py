"""Metrics that describe a training step, under verl's names."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from rlcore.batching.batch import Batch
from rlcore.repetition import loops
from rlcore.rewards.failures import failure_share
from rlcore.types import Episode, Metrics
from trainer.health.curves import FAILURE_SHARE, REPEATING, TIED
from trainer.observability.agent_metrics import agent_metrics
from trainer.rollout.step_episodes import StepEpisodes


def sample_metrics(samples: StepEpisodes) -> Metrics:
    """Returns the statistics of a step's episodes: scores, lengths, truncation and reward errors."""
    episodes = samples.reported
    if not episodes:
        return samples.metrics
    series: dict[str, Sequence[float]] = {
        "critic/score": [episode.grade.score for episode in episodes if episode.grade.applies],
        "critic/greedy_score": [episode.grade.score for episode in samples.greedy],
        "prompt_length": [len(episode.task.prompt_ids) for episode in episodes],
        "response_length": [len(episode.sampled_ids) for episode in episodes],
    }
    # A group filter's own failure share takes precedence, since it also counts the groups that were dropped.
    metrics = {FAILURE_SHARE: failure_share(episodes)} | samples.metrics
    for name, values in series.items():
        metrics |= spread(name, torch.tensor(values, dtype=torch.float64))
    metrics |= {f"reward/{name}/mean": mean for name, mean in part_means(episodes).items()}
    metrics |= agent_metrics(episodes)
    if samples.unscored:
        metrics["reward/unscored_share"] = len(samples.unscored) / len(episodes)
    return metrics | {
        "response_length/clip_ratio": truncated_share(episodes),
        "reward/errors": grader_errors([*episodes, *samples.greedy]),
        "reward/ungraded_samples": len(samples.ungraded),
        "perf/total_num_tokens": sum(series["prompt_length"]) + sum(series["response_length"]),
    }


def health_metrics(samples: StepEpisodes, compares_within_groups: bool) -> Metrics:
    """Returns the shares of repeating samples and of tied groups, which the health detectors read.

    Ties are measured only if the advantage estimator compares rewards within a group.
    """
    if not samples.trained:
        return {}
    metrics = {REPEATING: fmean(loops(episode.sampled_ids) for episode in samples.trained)}
    if compares_within_groups or samples.greedy:
        scores = defaultdict(set)
        for episode in (*samples.trained, *samples.greedy):
            scores[episode.group].add(episode.grade.score)
        metrics[TIED] = fmean(len(distinct) == 1 for distinct in scores.values())
    return metrics


def critic_metrics(batch: Batch) -> Metrics:
    """Returns statistics of the critic's values and returns, from before the step's updates."""
    values, returns = (batch.columns[name][batch.loss_mask] for name in ("values", "returns"))
    metrics = spread("critic/values", values) | spread("critic/returns", returns)
    if len(values) > 1:
        metrics["critic/vf_explained_var"] = float(1 - (returns - values).var() / (returns.var() + 1e-5))
    return metrics


def spread(name: str, values: Tensor) -> Metrics:
    """Returns the mean, max and min of `values` under the prefix `name`, or nothing if there are no values."""
    if len(values) == 0:
        return {}
    return {
        f"{name}/mean": float(values.mean()),
        f"{name}/max": float(values.max()),
        f"{name}/min": float(values.min()),
    }


def part_means(episodes: Sequence[Episode]) -> Metrics:
    """Returns the mean of each reward component, over the episodes that have that component."""
    parts = defaultdict(list)
    for episode in episodes:
        for name, value in episode.grade.parts.items():
            parts[name].append(value)
    return {name: fmean(values) for name, values in parts.items()}


def truncated_share(episodes: Sequence[Episode]) -> float:
    return fmean(episode.truncated for episode in episodes)


def grader_errors(episodes: Sequence[Episode]) -> int:
    return sum(episode.grade.error is not None for episode in episodes)


def kept_set_metrics(batch: Batch) -> Metrics:
    """Describes the kept sets of the sampled tokens, if the batch has any."""
    if batch.kept_sets is None or not batch.loss_mask.any():
        return {}
    sizes = batch.kept_sets.sizes[batch.loss_mask.numpy()]
    metrics = {
        "kept_set/unrecorded_share": float((sizes == 0).mean()),
        "kept_set/bytes_per_token": batch.kept_sets.nbytes / len(sizes),
    }
    if sizes.any():
        metrics["kept_set/mean_size"] = float(sizes[sizes > 0].mean())
    return metrics
