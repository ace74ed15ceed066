"""Reads and writes metrics.jsonl, which has one flat JSON object for each step."""

import json
import math
from pathlib import Path

from rlcore.errors import UserError, writing_files
from rlcore.paths import flush_to_disk, replace_text
from rlcore.types import History, Metrics


def metrics_line(step: int, metrics: Metrics) -> str:
    finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    return json.dumps({"step": step, **finite}) + "\n"


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, step: int, metrics: Metrics) -> None:
        with writing_files(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(metrics_line(step, metrics))

    def flush(self) -> None:
        if self._path.exists():
            flush_to_disk(self._path)

    def read(self) -> History:
        """Returns each step with its metrics. A last line that a crash left unfinished is skipped."""
        history = []
        lines = self._path.read_bytes().splitlines(keepends=True) if self._path.exists() else []
        for number, line in enumerate(lines, 1):
            try:
                metrics = {name: math.nan if value is None else value for name, value in json.loads(line).items()}
                step = int(metrics.pop("step"))
                metrics_line(step, metrics)  # raises if a value is not a number
                history.append((step, metrics))
            except (ValueError, KeyError, AttributeError, TypeError):
                if line.strip() and line.endswith((b"\n", b"\r")):
                    raise UserError(
                        f"Line {number} of {self._path} is not a step's metrics as JSON in UTF-8. Correct or remove it."
                    ) from None
        return history

    def keep_before(self, next_step: int) -> History:
        """Deletes the lines from `next_step` on, and returns the remaining history."""
        history = [(step, metrics) for step, metrics in self.read() if step < next_step]
        if self._path.exists():
            replace_text(self._path, "".join(metrics_line(*entry) for entry in history))
        return history
