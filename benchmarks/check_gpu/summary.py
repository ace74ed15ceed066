"""The summary file, which every run on one machine adds to."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from benchmarks.check_gpu.machine import Machine
from benchmarks.launch import write_json
from rlcore.errors import UserError, writing_files

# A part is recorded as unfinished when it starts, and stays so if the check is killed.
Status = Literal["passed", "failed", "timed out", "skipped", "unfinished"]


@dataclass
class Result:
    status: Status
    started: str
    seconds: float = 0
    reason: str | None = None  # for a skip or a failure
    tests: dict[str, Any] | None = None
    metrics: Any = None


class Summary:
    def __init__(self, path: Path, machine: Machine, device: str) -> None:
        """Results from other hardware or versions move to `earlier`, so that none stands under the wrong machine."""
        self._path = path
        description = {"device": device, **asdict(machine)}
        self._content: dict[str, Any] = {"machine": description, "parts": {}, "earlier": []}
        if path.exists():
            stored = _read(path)
            self._content["earlier"] = stored["earlier"]
            if stored["machine"] == description:
                self._content["parts"] = stored["parts"]
            else:
                self._content["earlier"].append({"machine": stored["machine"], "parts": stored["parts"]})

    def record(self, part: str, result: Result) -> None:
        fields = {name: value for name, value in asdict(result).items() if value is not None}
        self._content["parts"][part] = fields
        with writing_files(self._path):
            write_json(self._path, self._content)

    def table(self) -> str:
        lines = []
        for name, result in self._content["parts"].items():
            line = f"{name:<17}{result['status']:<11}{result['seconds']:5.0f} s  {result.get('reason', '')}"
            lines.append(line.rstrip())
        return "\n".join(lines)


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        return {key: stored[key] for key in ("machine", "parts", "earlier")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a summary of this check. Name another file with --summary.") from error
