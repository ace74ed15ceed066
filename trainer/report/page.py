"""Renders report.html. The page has no script, and every text from a run is escaped."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from rlcore.errors import writing_files
from rlcore.paths import replace_text
from trainer.checkpoints.resume import flat_settings
from trainer.health.curves import (
    FAILURE_SHARE,
    HELD_OUT,
    HELD_OUT_FAILURE_SHARE,
    HELD_OUT_KL,
    HELD_OUT_LOSS,
    LENGTH,
    REPEATING,
    SCORE,
    TIED,
    TOOL_USE,
    TRUNCATED,
    mean_rewards,
)
from trainer.report.charts import Chart, chart
from trainer.report.record import RunRecord
from trainer.report.verdict import comparison, headline, verdict

REPORT = "report.html"
MOST_RUNS = 8
_MOST_CHARTS = 24  # in one section

_PHASES = {
    "gen": "Generation and grading",
    "old_log_prob": "Old log-probs",
    "ref": "Reference",
    "teacher": "Teacher",
    "values": "Values",
    "update_critic": "Critic's update",
    "update_actor": "Actor's update",
    "update_weights": "Weight sync",
}
_BETWEEN_STEPS = {"write_samples": "Writing samples", "testing": "Validation", "save_checkpoint": "Saving"}
_KEYS_THAT_NAME_A_RUN = ("trainer.default_local_dir", "trainer.rollout_data_dir", "trainer.experiment_name")


def write_report(runs: Sequence[RunRecord], target: Path) -> None:
    sections = []
    for title, chart_titles in _sections(runs).items():
        charts, left_out = _charts(chart_titles, runs)
        if charts:
            sections.append((title, charts, left_out))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    page = template.render(
        runs=runs,
        headline=headline,
        verdict=verdict,
        comparison=comparison(runs),
        sections=sections,
        time_spent=_time_spent,
        differences=_differences(runs),
    )
    with writing_files(target):
        replace_text(target, page.encode(errors="replace").decode())


def _sections(runs: Sequence[RunRecord]) -> dict[str, dict[str, str]]:
    """Maps each section's title to its charts, which are given as {metric: chart title}."""
    sources = mean_rewards(dict.fromkeys((name for run in runs for name in run.curves.by_name), 0))
    failures = {FAILURE_SHARE: "Failed grades in training", HELD_OUT_FAILURE_SHARE: "Failed grades in validation"}
    return {
        "Loss": {HELD_OUT_LOSS: "Held-out loss", "train/loss": "Training loss"},
        "Distillation": {HELD_OUT_KL: "Held-out KL from the teacher", "distillation/divergence": "Training divergence"},
        "Reward": {HELD_OUT: "Held-out reward", SCORE: "Training reward", TIED: "Groups that tie"}
        | {name: title for name, title in failures.items() if any(_rises_above_zero(run, name) for run in runs)}
        | {f"val-core/{source}/reward/mean@{n}": f"Held out: {source}" for source, n in sources if len(sources) > 1},
        "Parts of the reward": {f"reward/{name}/mean": name for run in runs for name in run.curves.parts},
        "Lengths": {LENGTH: "Tokens per answer", TRUNCATED: "Truncated", REPEATING: "Ending in a loop"},
        "Turns and tools": {
            "num_turns/mean": "Turns per episode",
            TOOL_USE: "Episodes with a valid call",
            "tool_call_counts/mean": "Calls per episode",
            "tools/failure_frequency": "Calls that failed",
            "timing_s/agent_loop/tool_calls/mean": "Seconds in tools, per episode",
            "agent/failed_episodes": "Failed episodes",
        },
        "Updates": {
            "actor/entropy": "Entropy",
            "actor/kl_loss": "KL from the start",
            "actor/reward_kl_penalty": "KL in the reward",
            "actor/grad_norm": "Gradient norm",
            "actor/lr": "Learning rate",
            "train/entropy": "Entropy",
            "train/grad_norm": "Gradient norm",
            "train/lr": "Learning rate",
            "training/rollout_logprobs_diff_mean": "Log-prob gap, engine vs. trainer",
            "critic/vf_explained_var": "Critic's explained variance",
            "pipeline/lag_mean": "Lag",
            "pipeline/ess": "Effective sample size",
            "perf/floor_share": "Roofline time / step time",
            "timing_s/step": "Seconds per step",
        },
    }


def _rises_above_zero(run: RunRecord, metric: str) -> bool:
    return metric in run.curves.by_name and run.curves.by_name[metric].highest > 0


def _charts(titles: dict[str, str], runs: Sequence[RunRecord]) -> tuple[list[Chart], int]:
    """Returns a section's charts, and the number that are left out for being over the limit."""
    charts = (chart(title, metric, runs) for metric, title in list(titles.items())[:_MOST_CHARTS])
    return [each for each in charts if each], max(len(titles) - _MOST_CHARTS, 0)


def _time_spent(run: RunRecord) -> list[tuple[str, float, float]]:
    """Returns (label, seconds, share of the total) for each phase of the run."""

    def total(phase: str) -> float:
        curve = run.curves.by_name.get(f"timing_s/{phase}")
        return sum(curve.values) if curve else 0

    seconds = {label: total(phase) for phase, label in _PHASES.items()}
    if run.settings.sft.enable:
        seconds = {"Reading the data": total("gen"), "Update": total("update_actor")}
    seconds["The rest"] = total("step") - sum(seconds.values())
    seconds |= {label: total(phase) for phase, label in _BETWEEN_STEPS.items()}
    if run.settings.sft.enable:
        del seconds[_BETWEEN_STEPS["write_samples"]]
    spent = {label: value for label, value in seconds.items() if value > 0}
    return [(label, value, value / sum(spent.values())) for label, value in spent.items()]


def _differences(runs: Sequence[RunRecord]) -> dict[str, list[str]]:
    """Returns the settings that differ between the runs, with each run's value."""
    all_settings = [flat_settings(run.settings) for run in runs]
    differences = {}
    for key in dict.fromkeys(key for settings in all_settings for key in settings):
        values = [str(settings.get(key)) for settings in all_settings]
        if len(set(values)) > 1 and key not in _KEYS_THAT_NAME_A_RUN:
            differences[key] = values
    return differences
