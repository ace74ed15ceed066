"""Lays out the report's charts. Positions are percentages of a chart's size, with y measured from the top."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from trainer.health.curves import HELD_OUT, HELD_OUT_ERROR, Curve
from trainer.report.record import RunRecord

_MOST_POINTS = 240
_MOST_DOTS = 30


@dataclass(frozen=True)
class Line:
    run: int
    points: str
    band: str  # a polygon: the standard error, or the range of the steps that one point stands for
    dots: list[tuple[str, str]]


@dataclass(frozen=True)
class Mark:
    run: int
    x: str
    number: int  # the finding's number in its run
    collapse: bool


@dataclass(frozen=True)
class Chart:
    title: str
    metric: str
    lines: list[Line]
    marks: list[Mark]
    ticks: list[tuple[str, str]]  # (y, label) pairs
    last_step: int

    @property
    def flags(self) -> list[tuple[str, str, Mark]]:
        """Merges marks that are close together. Returns (x, label, most severe mark) for each cluster."""
        clusters: list[list[Mark]] = []
        for mark in sorted(self.marks, key=lambda mark: float(mark.x)):
            if not clusters or float(mark.x) - float(clusters[-1][0].x) > 12:
                clusters.append([])
            clusters[-1].append(mark)
        flags = []
        for marks in clusters:
            label = ",".join(str(mark.number) for mark in marks[:2])
            if len(marks) > 2:
                label += "+"
            flags.append((marks[0].x, label, max(marks, key=lambda mark: mark.collapse)))
        return flags


def chart(title: str, metric: str, runs: Sequence[RunRecord]) -> Chart | None:
    """Lays out one metric for all the runs. Returns None if no run has the metric."""
    curves = {number: run.curves.by_name[metric] for number, run in enumerate(runs) if metric in run.curves.by_name}
    if not curves:
        return None
    finding_steps = [finding.step for run in runs for finding in run.findings]
    last = max([1, *(run.curves.step for run in runs), *finding_steps])
    lowest = min(curve.lowest for curve in curves.values())
    highest = max(curve.highest for curve in curves.values())
    ticks = _round_ticks(lowest, highest)

    def x(step: float) -> str:
        return f"{100 * step / last:.1f}"

    def y(value: float) -> str:
        return f"{min(max(100 * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 0), 100):.1f}"

    lines = []
    marks = []
    for run_index, curve in curves.items():
        run = runs[run_index]
        errors = run.curves.by_name[HELD_OUT_ERROR].values if metric == HELD_OUT else None
        lines.append(_line(run_index, curve, errors, x, y))
        for number, finding in enumerate(run.findings, 1):
            marks.append(Mark(run=run_index, x=x(finding.step), number=number, collapse=finding.collapse))
    return Chart(
        title=title,
        metric=metric,
        lines=lines,
        marks=marks,
        ticks=[(y(tick), f"{tick:.4g}") for tick in ticks],
        last_step=last,
    )


def _line(
    run: int, curve: Curve, errors: list[float] | None, x: Callable[[float], str], y: Callable[[float], str]
) -> Line:
    """Lays out one run's curve. A long curve is averaged down to at most `_MOST_POINTS` points."""
    steps_per_point = math.ceil(len(curve.values) / _MOST_POINTS)
    middle = []
    upper = []
    lower = []
    for start in range(0, len(curve.values), steps_per_point):
        at = x(fmean(curve.steps[start : start + steps_per_point]))
        values = curve.values[start : start + steps_per_point]
        error = errors[start] if errors else 0
        middle.append((at, y(sum(value / len(values) for value in values))))
        upper.append((at, y(max(values) + error)))
        lower.append((at, y(min(values) - error)))
    band = _points([*upper, *reversed(lower)]) if upper != lower else ""
    dots = middle if len(middle) <= _MOST_DOTS else []
    return Line(run=run, points=_points(middle), band=band, dots=dots)


def _points(points: list[tuple[str, str]]) -> str:
    return " ".join(map(",".join, points))


def _round_ticks(low: float, high: float) -> list[float]:
    """A few round numbers that enclose the range."""
    low = max(low, -1e300)
    high = min(high, 1e300)
    if high - low <= 1e-3 * max(abs(high), 1e-30):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if abs(high) > 1e-30 else (0, 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 3))
    gap = next(factor * unit for factor in (1, 2, 5, 10) if (high - low) / (factor * unit) <= 4)
    return [number * gap for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
