"""What a run returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from rlcore.types import Metrics
from trainer.observability.metrics_file import MetricsFile
from trainer.report.page import REPORT


@dataclass(frozen=True)
class RunResult:
    """A run's metrics and the paths of its results. A path is None if the run did not write it."""

    folder: Path
    metrics: list[Metrics] = field(default_factory=list, repr=False)  # one dict a step, as in metrics.jsonl
    final: Path | None = None
    best: Path | None = None
    report: Path | None = None

    @classmethod
    def of(cls, folder: Path) -> Self:
        def if_written(name: str) -> Path | None:
            return folder / name if (folder / name).exists() else None

        return cls(
            folder=folder,
            metrics=[{"step": step, **metrics} for step, metrics in MetricsFile(folder / "metrics.jsonl").read()],
            final=if_written("final"),
            best=if_written("best"),
            report=if_written(REPORT),
        )
