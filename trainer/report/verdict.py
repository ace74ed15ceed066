"""Summarises a run, or a comparison of runs, in a few sentences."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from trainer.health.curves import (
    FAILURE_SHARE,
    HELD_OUT,
    HELD_OUT_ERROR,
    HELD_OUT_FAILURE_SHARE,
    HELD_OUT_KL,
    HELD_OUT_LOSS,
    SCORE,
)
from trainer.health.failed_grades import percent
from trainer.report.record import RunRecord
from trainer.wording import count, listing

_LOSSES = {
    "train/loss": "training loss",
    HELD_OUT_LOSS: "held-out loss",
    "distillation/divergence": "divergence from the teacher",
    HELD_OUT_KL: "held-out KL",
}


def headline(run: RunRecord) -> str:
    if run.standing:
        return "Collapsed"
    return count(len(run.findings), "finding") if run.findings else "No findings"


def verdict(run: RunRecord) -> str:
    return " ".join(
        filter(None, [_describe_progress(run), _describe_failed_grades(run), _describe_findings(run), run.ending])
    )


def comparison(runs: Sequence[RunRecord]) -> str:
    """Says which run ends with the best held-out reward. Empty if fewer than two runs have one."""
    ends = [
        (run.curves.by_name[HELD_OUT].values[-1], run.curves.by_name[HELD_OUT_ERROR].values[-1], run.name)
        for run in runs
        if HELD_OUT in run.curves.by_name
    ]
    if len(ends) < 2:
        return ""
    ends.sort(reverse=True)
    best, error, name = ends[0]
    second, other_error, other = ends[1]
    how = "beyond" if best - second > 2 * math.hypot(error, other_error) else "within"
    return (
        f"{name} ends with the highest held-out reward, {best:.3f}. Next is {other}, with {second:.3f}: "
        f"a difference {how} the validations' noise."
    )


def _describe_progress(run: RunRecord) -> str:
    steps = count(run.curves.step, "step")
    if not run.settings.uses_advantages and (changes := list(_changes_of_losses(run))):
        return f"Over {steps} {', and '.join(changes)}."
    held_out = run.curves.by_name.get(HELD_OUT)
    score = run.curves.by_name.get(SCORE)
    if held_out and len(held_out.values) > 1:
        errors = run.curves.by_name[HELD_OUT_ERROR].values
        first = held_out.values[0]
        last = held_out.values[-1]
        is_noise = abs(last - first) <= 2 * math.hypot(errors[0], errors[-1])
        noise = ", which is within its noise" if is_noise else ""
        text = f"Over {steps} the held-out reward went from {first:.3f} to {last:.3f}{noise}."
        if held_out.highest > max(first, last):
            text += f" Its best was {held_out.highest:.3f}, at step {held_out.steps[held_out.peak]:,}."
        return text
    if score:
        start = fmean(score.first_values)
        end = fmean(score.values[-len(score.first_values) :])
        change = f"went from {start:.3f} to {end:.3f}" if len(score.values) > 2 else f"was {end:.3f}"
        validations = run.curves.by_name.get(HELD_OUT_FAILURE_SHARE)
        if validations and len(validations.values) > 1:
            return f"Over {steps} the training reward {change}. Too many grades failed to compare its validations."
        return f"Over {steps} the training reward {change}. There are no two validations to compare."
    if held_out:
        return f"The held-out reward is {held_out.values[0]:.3f}."
    if HELD_OUT_FAILURE_SHARE in run.curves.by_name:
        return "Too many grades failed for the held-out reward to count."
    return "No step has been logged."


def _changes_of_losses(run: RunRecord) -> Iterator[str]:
    for metric, words in _LOSSES.items():
        if curve := run.curves.by_name.get(metric):
            start = f"went from {curve.values[0]:.3f} to" if len(curve.values) > 1 else "was"
            yield f"the {words} {start} {curve.values[-1]:.3f}"


def _describe_failed_grades(run: RunRecord) -> str:
    shares = []
    for metric, samples in {FAILURE_SHARE: "training", HELD_OUT_FAILURE_SHARE: "held-out"}.items():
        curve = run.curves.by_name.get(metric)
        if curve and curve.highest > 0:
            shares.append(f"{percent(fmean(curve.values))} of the {samples} samples")
    return f"The reward failed on {' and '.join(shares)}." if shares else ""


def _describe_findings(run: RunRecord) -> str:
    if not run.findings:
        return "The monitor found nothing wrong." if run.curves.step else ""
    sentences = []
    rollbacks = max(finding.rollback or 0 for finding in run.findings)
    if rollbacks:
        sentences.append(f"It collapsed and was rolled back {count(rollbacks, 'time')}, each to a lower learning rate.")
    remaining = [finding for finding in run.findings if not finding.rollback]
    latest_collapses = {finding.kind: finding for finding in remaining if finding.collapse}
    unrecovered = [finding for finding in latest_collapses.values() if finding.kind in run.standing]
    collapse = min(unrecovered, key=lambda finding: finding.step, default=None)
    if collapse:
        sentences.append(f"It collapsed at step {collapse.step:,}: {collapse.message}")
    others = [f"{finding.kind} at step {finding.step:,}" for finding in remaining if finding is not collapse]
    if others:
        verb = "also found" if sentences else "found"
        sentences.append(f"The monitor {verb} {listing(others, 4)}.")
    if latest_collapses and not collapse:
        sentences.append("It has recovered since.")
    return " ".join(sentences)
