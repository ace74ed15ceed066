"""What a report reads from a run folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlcore.errors import UserError
from rlcore.secrets.redaction import redact
from rlcore.settings.schema import Settings
from trainer.checkpoints.run_layout import stored_settings
from trainer.health.curves import Curves
from trainer.health.detectors import replay
from trainer.health.finding import Finding, read_findings
from trainer.observability.answers import Followed, read_answers
from trainer.observability.metrics_file import MetricsFile

_MOST_BYTES = 2**30  # of metrics: about 300,000 steps


@dataclass(frozen=True)
class RunRecord:
    name: str
    settings: Settings
    curves: Curves
    findings: list[Finding]  # by step
    standing: set[str]  # the kinds of collapse that it has not recovered from
    answers: list[Followed]
    ending: str  # a sentence on how the run ended, or none


def read_run(folder: Path, name: str | None = None, ending: str = "") -> RunRecord:
    """The detectors run again, so a folder from before a detector was added gets its findings too."""
    metrics = folder / "metrics.jsonl"
    try:
        if not (metrics.exists() or (folder / "config.yaml").exists()):
            raise UserError(f"{folder} is not a run folder: it has no metrics.jsonl.")
        if metrics.exists() and metrics.stat().st_size > _MOST_BYTES:
            raise UserError(f"{metrics} is over 1 GiB, the most that a report reads.")
        settings, told, answers = stored_settings(folder), read_findings(folder), read_answers(folder)
        again = replay(sorted(dict(MetricsFile(metrics).read()).items()), settings)
    except OSError as error:
        raise UserError(f"Cannot read the run: {error}") from error
    topics = {finding.topic for finding in told if not finding.rollback} | {(f.topic, f.step) for f in told}
    findings = [*told, *(f for f in again.findings if f.topic not in topics and (f.topic, f.step) not in topics)]
    findings = [_redacted(finding) for finding in findings]
    if not ending and (folder / "final").is_dir():
        ending = "It has finished."
    findings.sort(key=lambda finding: finding.step)
    return RunRecord(name or folder.name, settings, again.curves, findings, again.standing, answers, redact(ending))


def _redacted(finding: Finding) -> Finding:
    """A finding may quote a reward's error, and earlier releases stored that as it was."""
    sample = finding.sample and redact(finding.sample)
    return finding.model_copy(update={"message": redact(finding.message), "sample": sample})


def read_runs(folders: Sequence[Path]) -> list[RunRecord]:
    """Each is named by as much of its path as tells them apart."""
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    return [read_run(folder, str(folder.relative_to(shared))) for folder in folders]
