"""Figures that describe a training step, under verl's names."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from rlcore.types import Metrics, Trajectory


def sample_metrics(trajectories: Sequence[Trajectory]) -> Metrics:
    scores = [t.grade.score for t in trajectories]
    series: dict[str, Sequence[float]] = {
        "critic/score": scores,
        "critic/rewards": scores,  # the score less a KL penalty, where there is one
        "prompt_length": [len(t.prompt.token_ids) for t in trajectories],
        "response_length": [len(t.completion.token_ids) for t in trajectories],
    }
    metrics: Metrics = {}
    for name, values in series.items():
        metrics |= {f"{name}/mean": fmean(values), f"{name}/max": max(values), f"{name}/min": min(values)}
    metrics |= {f"reward/{name}/mean": mean for name, mean in part_means(trajectories).items()}
    return metrics | {
        "response_length/clip_ratio": cut_off_share(trajectories),
        "reward/errors": grader_errors(trajectories),
        "perf/total_num_tokens": sum(series["prompt_length"]) + sum(series["response_length"]),
    }


def speed_metrics(trajectories: Sequence[Trajectory], timings: Metrics, workers: int) -> Metrics:
    generated = sum(len(t.completion.token_ids) for t in trajectories)
    total = generated + sum(len(t.prompt.token_ids) for t in trajectories)
    tokens = {"gen": generated, "ref": total, "update_actor": total}
    return {
        "perf/time_per_step": timings["timing_s/step"],
        "perf/throughput": total / timings["timing_s/step"] / workers,
        **{
            f"timing_per_token_ms/{phase}": 1000 * timings[f"timing_s/{phase}"] / count
            for phase, count in tokens.items()
            if f"timing_s/{phase}" in timings
        },
    }


def part_means(trajectories: Sequence[Trajectory]) -> Metrics:
    """Each over the samples that have the part."""
    parts = defaultdict(list)
    for trajectory in trajectories:
        for name, value in trajectory.grade.parts.items():
            parts[name].append(value)
    return {name: fmean(values) for name, values in parts.items()}


def cut_off_share(trajectories: Sequence[Trajectory]) -> float:
    return fmean(t.completion.finish_reason == "length" for t in trajectories)


def grader_errors(trajectories: Sequence[Trajectory]) -> int:
    return sum(t.grade.error is not None for t in trajectories)
