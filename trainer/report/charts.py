"""Lays curves out for the page. Positions are in hundredths of a chart, with y from the top."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from trainer.health.curves import HELD_OUT, HELD_OUT_ERROR, Curve
from trainer.report.record import RunRecord

_MOST_POINTS, _MOST_DOTS = 240, 30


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
    number: int  # the finding's, in its run
    collapse: bool


@dataclass(frozen=True)
class Chart:
    title: str
    metric: str
    lines: list[Line]
    marks: list[Mark]
    ticks: list[tuple[str, str]]  # each one's y and label
    last_step: int

    @property
    def flags(self) -> list[tuple[str, str, Mark]]:
        """Each one's x, its label and the gravest of its marks. Marks that are close share one."""
        clusters: list[list[Mark]] = []
        for mark in sorted(self.marks, key=lambda mark: float(mark.x)):
            if not clusters or float(mark.x) - float(clusters[-1][0].x) > 12:
                clusters.append([])
            clusters[-1].append(mark)
        return [
            (marks[0].x, ",".join(str(m.number) for m in marks[:2]) + "+" * (len(marks) > 2), max(marks, key=_gravity))
            for marks in clusters
        ]


def _gravity(mark: Mark) -> bool:
    return mark.collapse


def chart(title: str, metric: str, runs: Sequence[RunRecord]) -> Chart | None:
    """None if no run has the metric."""
    curves = {number: run.curves.by_name[metric] for number, run in enumerate(runs) if metric in run.curves.by_name}
    if not curves:
        return None
    last = max([1, *(run.curves.step for run in runs), *(f.step for run in runs for f in run.findings)])
    ticks = _round_ticks(min(c.lowest for c in curves.values()), max(c.highest for c in curves.values()))

    def x(step: float) -> str:
        return f"{100 * step / last:.1f}"

    def y(value: float) -> str:
        return f"{min(max(100 * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 0), 100):.1f}"

    errors = {n: runs[n].curves.by_name[HELD_OUT_ERROR].values for n in curves if metric == HELD_OUT}
    return Chart(
        title,
        metric,
        [_line(number, curve, errors.get(number), x, y) for number, curve in curves.items()],
        [Mark(n, x(f.step), place, f.collapse) for n in curves for place, f in enumerate(runs[n].findings, 1)],
        [(y(tick), f"{tick:.4g}") for tick in ticks],
        last,
    )


def _line(
    run: int, curve: Curve, errors: list[float] | None, x: Callable[[float], str], y: Callable[[float], str]
) -> Line:
    size, middle, upper, lower = -(-len(curve.values) // _MOST_POINTS), [], [], []
    for start in range(0, len(curve.values), size):
        at, values = x(fmean(curve.steps[start : start + size])), curve.values[start : start + size]
        error = errors[start] if errors else 0
        middle.append((at, y(sum(value / len(values) for value in values))))
        upper.append((at, y(max(values) + error)))
        lower.append((at, y(min(values) - error)))
    band = _points([*upper, *reversed(lower)]) if upper != lower else ""
    return Line(run, _points(middle), band, middle if len(middle) <= _MOST_DOTS else [])


def _points(points: list[tuple[str, str]]) -> str:
    return " ".join(map(",".join, points))


def _round_ticks(low: float, high: float) -> list[float]:
    """A few round numbers that enclose the range."""
    low, high = max(low, -1e300), min(high, 1e300)
    if high - low <= 1e-3 * max(abs(high), 1e-30):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if abs(high) > 1e-30 else (0, 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 3))
    gap = next(factor * unit for factor in (1, 2, 5, 10) if (high - low) / (factor * unit) <= 4)
    return [number * gap for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
