"""Puts an evaluation's metrics into a few lines."""

from collections.abc import Iterator

from rlcore.types import Metrics
from trainer.health.curves import mean_rewards
from trainer.wording import count

_SIGNIFICANT = 0.05


def summary_lines(metrics: Metrics) -> Iterator[str]:
    """Each number is followed by its standard error."""
    for source, n in mean_rewards(metrics):
        core = f"val-core/{source}"
        aux = f"val-aux/{source}"
        main = "acc" if f"{core}/acc/mean@{n}" in metrics else "reward"
        names = [main]
        if metrics[f"{core}/{main}/mean@{n}"] != metrics[f"{core}/reward/mean@{n}"]:
            names.append("reward")
        yield f"\n{source}"
        for name in names:
            yield _line(f"{name} mean@{n}", metrics[f"{core}/{name}/mean@{n}"], metrics.get(f"{aux}/{name}/stderr@{n}"))
        for k in range(2, n + 1):
            chance = metrics.get(f"{core if k == n else aux}/{main}/pass@{k}")
            if chance is not None:
                yield _line(f"pass@{k}", chance, metrics.get(f"{aux}/{main}/pass@{k}/stderr"))
        if f"{core}/{main}/maj@{n}/mean" in metrics:
            vote = metrics[f"{core}/{main}/maj@{n}/mean"]
            yield _line(f"majority of {n}", vote, metrics.get(f"{aux}/{main}/maj@{n}/stderr"))
        if share := metrics.get(f"{aux}/cut_off/mean@{n}"):
            yield f"  {share:.1%} of the answers were truncated. data.max_response_length sets the limit."
        if errors := metrics[f"{aux}/reward/errors"]:
            yield f"  {count(int(errors), 'grade')} failed, and counted as wrong."
        for name in names if f"compare/{source}/{main}/difference" in metrics else ["reward"]:
            yield from _comparison(metrics, f"compare/{source}/{name}", name)
    for name, value in metrics.items():
        source, _, kind = name.removeprefix("val-aux/").rpartition("/reward/")
        if kind == "unscored_prompts":
            yield f"No reward applies to {count(int(value), 'prompt')} of {source}, which the numbers leave out."
        elif kind == "error_share" and value == 1:
            yield f"Every grade of {source} failed, so it has no numbers."


def _line(label: str, value: float, error: float | None) -> str:
    return f"  {label:<16} {value:.3f}" + ("" if error is None else f" +- {error:.3f}")


def _comparison(metrics: Metrics, prefix: str, name: str) -> Iterator[str]:
    if f"{prefix}/difference" not in metrics:
        return
    yield _line(f"{name} baseline", metrics[f"{prefix}/baseline"], None)
    text = _line("difference", metrics[f"{prefix}/difference"], metrics.get(f"{prefix}/stderr"))
    text += (
        f"; better on {count(int(metrics[f'{prefix}/better']), 'prompt')}, worse on {metrics[f'{prefix}/worse']:,.0f}"
    )
    if (p_value := metrics.get(f"{prefix}/p_value")) is not None:
        shown = "p < 0.0001" if p_value < 1e-4 else f"p = {p_value:.2g}"
        text += f"; paired t-test {shown}, so it is {'beyond' if p_value < _SIGNIFICANT else 'within'} noise"
    yield text
