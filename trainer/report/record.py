"""Reads from a run folder everything that its report shows."""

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
from trainer.observability.answers import TrackedPrompt, read_answers
from trainer.observability.metrics_file import MetricsFile
from trainer.observability.pass_rate_files import Unsolved, read_unsolved

_MOST_BYTES = 2**30  # of metrics: about 300,000 steps


@dataclass(frozen=True)
class RunRecord:
    name: str
    settings: Settings
    curves: Curves
    findings: list[Finding]  # by step
    standing: set[str]  # the kinds of collapse that it has not recovered from
    answers: list[TrackedPrompt]
    unsolved: Unsolved | None
    ending: str  # a sentence on how the run ended, or none


def read_run(folder: Path, name: str | None = None, ending: str = "") -> RunRecord:
    """Reads a run folder. The detectors run again, so an old run also gets the findings of newer detectors."""
    metrics = folder / "metrics.jsonl"
    try:
        if not (metrics.exists() or (folder / "config.yaml").exists()):
            raise UserError(f"{folder} is not a run folder: it has no metrics.jsonl.")
        if metrics.exists() and metrics.stat().st_size > _MOST_BYTES:
            raise UserError(f"{metrics} is over 1 GiB, the most that a report reads.")
        settings = stored_settings(folder)
        stored = read_findings(folder)
        answers = read_answers(folder)
        unsolved = read_unsolved(folder)
        replayed = replay(sorted(dict(MetricsFile(metrics).read()).items()), settings)
    except OSError as error:
        raise UserError(f"Cannot read the run: {error}") from error
    # A finding that was rolled back hides only its own step, since the problem may have come back later.
    known_topics = {finding.topic for finding in stored if not finding.rollback}
    known_steps = {(finding.topic, finding.step) for finding in stored}
    new = [
        finding
        for finding in replayed.findings
        if finding.topic not in known_topics and (finding.topic, finding.step) not in known_steps
    ]
    findings = [_redacted(finding) for finding in [*stored, *new]]
    if not ending and (folder / "final").is_dir():
        ending = "It has finished."
    findings.sort(key=lambda finding: finding.step)
    return RunRecord(
        name=name or folder.name,
        settings=settings,
        curves=replayed.curves,
        findings=findings,
        standing=replayed.standing,
        answers=answers,
        unsolved=unsolved,
        ending=redact(ending),
    )


def _redacted(finding: Finding) -> Finding:
    """Removes secrets from a finding. It may quote a reward's error, which earlier releases stored unredacted."""
    sample = finding.sample and redact(finding.sample)
    return finding.model_copy(update={"message": redact(finding.message), "sample": sample})


def read_runs(folders: Sequence[Path]) -> list[RunRecord]:
    """Reads several runs, and names each by its path below their common parent folder."""
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    return [read_run(folder, str(folder.relative_to(shared))) for folder in folders]
