"""A run in a few sentences."""

import math
from collections.abc import Sequence
from statistics import fmean

from trainer.health.curves import FAILURE_SHARE, HELD_OUT, HELD_OUT_ERROR, HELD_OUT_FAILURE_SHARE, SCORE
from trainer.health.failed_grades import percent
from trainer.report.record import RunRecord
from trainer.wording import count, listing


def headline(run: RunRecord) -> str:
    if run.standing:
        return "Collapsed"
    return count(len(run.findings), "finding") if run.findings else "No findings"


def verdict(run: RunRecord) -> str:
    return " ".join(filter(None, [_progress(run), _failures(run), _trouble(run), run.ending]))


def comparison(runs: Sequence[RunRecord]) -> str:
    ends = [
        (run.curves.by_name[HELD_OUT].values[-1], run.curves.by_name[HELD_OUT_ERROR].values[-1], run.name)
        for run in runs
        if HELD_OUT in run.curves.by_name
    ]
    if len(ends) < 2:
        return ""
    (best, error, name), (second, other_error, other) = sorted(ends, reverse=True)[:2]
    how = "beyond" if best - second > 2 * math.hypot(error, other_error) else "within"
    return (
        f"{name} ends with the highest held-out reward, {best:.3f}. Next is {other}, with {second:.3f}: "
        f"a difference {how} the validations' noise."
    )


def _progress(run: RunRecord) -> str:
    steps, held_out, score = count(run.curves.step, "step"), *map(run.curves.by_name.get, (HELD_OUT, SCORE))
    if held_out and len(held_out.values) > 1:
        errors, first, last = run.curves.by_name[HELD_OUT_ERROR].values, held_out.values[0], held_out.values[-1]
        noise = ", which is within its noise" * (abs(last - first) <= 2 * math.hypot(errors[0], errors[-1]))
        text = f"Over {steps} the held-out reward went from {first:.3f} to {last:.3f}{noise}."
        if held_out.highest > max(first, last):
            text += f" Its best was {held_out.highest:.3f}, at step {held_out.steps[held_out.peak]:,}."
        return text
    if score:
        start, end = fmean(score.opening), fmean(score.values[-len(score.opening) :])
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


def _failures(run: RunRecord) -> str:
    shares = []
    for metric, samples in {FAILURE_SHARE: "training", HELD_OUT_FAILURE_SHARE: "held-out"}.items():
        curve = run.curves.by_name.get(metric)
        if curve and curve.highest > 0:
            shares.append(f"{percent(fmean(curve.values))} of the {samples} samples")
    return f"The reward failed on {' and '.join(shares)}." if shares else ""


def _trouble(run: RunRecord) -> str:
    if not run.findings:
        return "The monitor found nothing wrong." * bool(run.curves.step)
    sentences, rollbacks = [], max(finding.rollback or 0 for finding in run.findings)
    if rollbacks:
        sentences.append(f"It collapsed and was rolled back {count(rollbacks, 'time')}, each to a lower learning rate.")
    latest = {f.kind: f for f in run.findings if f.collapse and not f.rollback}
    if collapse := min((f for f in latest.values() if f.kind in run.standing), key=lambda f: f.step, default=None):
        sentences.append(f"It collapsed at step {collapse.step:,}: {collapse.message}")
    others = [f"{f.kind} at step {f.step:,}" for f in run.findings if f is not collapse and not f.rollback]
    if others:
        sentences.append(f"The monitor {'also ' * bool(sentences)}found {listing(others, 4)}.")
    return " ".join(sentences) + " It has recovered since." * bool(latest and not collapse)
