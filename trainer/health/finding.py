"""A finding, and findings.jsonl, which has one a line."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from rlcore.errors import UserError, writing_files
from rlcore.paths import replace_text

FINDINGS = "findings.jsonl"


class Finding(BaseModel):
    model_config = ConfigDict(frozen=True)

    step: int
    kind: str
    message: str  # the figures, the likely cause and what to change
    subject: str = ""  # where a kind may be found of several things
    collapse: bool = False
    sound_until: int | None = None  # for a collapse, the last step whose weights showed no sign of it
    sample: str | None = None
    rollback: int | None = None  # the number of the one that it led to, which undid its step

    @property
    def topic(self) -> tuple[str, str, bool]:
        """Each is told once."""
        return self.kind, self.subject, self.collapse


def read_findings(folder: Path) -> list[Finding]:
    path, findings = folder / FINDINGS, []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            findings += [Finding.model_validate_json(line)] if line.strip() else []
        except ValidationError:
            raise UserError(
                f"Line {number} of {path} is not a finding as JSON in UTF-8. Correct or remove it."
            ) from None
    return findings


def write_findings(folder: Path, findings: list[Finding]) -> None:
    with writing_files(folder / FINDINGS):
        replace_text(folder / FINDINGS, "".join(f"{f.model_dump_json(exclude_defaults=True)}\n" for f in findings))
