"""Compares two evaluations of the same rows, prompt by prompt."""

from collections.abc import Sequence
from statistics import fmean

from rlcore.sample_statistics import paired_t_test, standard_error
from rlcore.types import Episode, Metrics
from trainer.evaluation.metrics import by_source, prompt_values


def paired_metrics(episodes: Sequence[Episode], baseline: Sequence[Episode]) -> Metrics:
    """Returns the `compare/` metrics of each data source, over the prompts that both evaluations have scored.

    Each prompt gives one difference, between the means of its samples. Pairing removes the spread between easy and
    hard prompts, so it shows smaller differences than two separate standard errors would.
    """
    metrics = Metrics()
    baseline_sources = by_source(baseline)
    for source, own in by_source(episodes).items():
        others = baseline_sources.get(source, [])
        if any(all(episode.grade.error for episode in side) for side in (own, others)):
            continue
        means = _means_by_row(own)
        baseline_means = _means_by_row(others)
        for name in means.keys() & baseline_means.keys():
            rows = sorted(means[name].keys() & baseline_means[name].keys())
            if not rows:
                continue
            differences = [means[name][row] - baseline_means[name][row] for row in rows]
            values = {
                "baseline": fmean(baseline_means[name][row] for row in rows),
                "difference": fmean(differences),
                "better": sum(difference > 0 for difference in differences),
                "worse": sum(difference < 0 for difference in differences),
            }
            if len(rows) > 1:
                values |= {"stderr": standard_error(differences), "p_value": paired_t_test(differences)}
            metrics |= {f"compare/{source}/{name}/{key}": value for key, value in values.items()}
    return dict(sorted(metrics.items()))


def _means_by_row(source_episodes: Sequence[Episode]) -> dict[str, dict[int, float]]:
    rows = dict.fromkeys(episode.task.index for episode in source_episodes)
    return {
        name: dict(zip(rows, map(fmean, values), strict=True))
        for name, values in prompt_values(source_episodes).items()
    }
