"""A finding is a problem that a detector has noticed. findings.jsonl stores one on each line."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from rlcore.errors import UserError, writing_files
from rlcore.paths import replace_text

FINDINGS = "findings.jsonl"


class Finding(BaseModel):
    model_config = ConfigDict(frozen=True)

    step: int
    kind: str
    message: str  # the numbers, the likely cause and what to change
    subject: str = ""  # tells apart findings of one kind, such as two components of a reward
    collapse: bool = False
    sound_until: int | None = None  # for a collapse, the last step whose weights showed no sign of it
    sample: str | None = None
    rollback: int | None = None  # the number of the rollback that this finding caused, if any

    @property
    def topic(self) -> tuple[str, str, bool]:
        """Identifies the problem, so that it is reported only once."""
        return self.kind, self.subject, self.collapse

    def describe(self) -> str:
        sample = "" if self.sample is None else f"\n  A sample: {self.sample or '(empty)'}"
        return f"{self.kind} at step {self.step}: {self.message}{sample}"


def read_findings(folder: Path) -> list[Finding]:
    path = folder / FINDINGS
    findings = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            if line.strip():
                findings.append(Finding.model_validate_json(line))
        except ValidationError:
            raise UserError(
                f"Line {number} of {path} is not a finding as JSON in UTF-8. Correct or remove it."
            ) from None
    return findings


def write_findings(folder: Path, findings: Sequence[Finding]) -> None:
    text = "".join(f"{finding.model_dump_json(exclude_defaults=True)}\n" for finding in findings)
    with writing_files(folder / FINDINGS):
        replace_text(folder / FINDINGS, text)
