"""metrics.jsonl: one flat object a step."""

import json
import math
from contextlib import suppress
from pathlib import Path

from rlcore.errors import writing_files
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
        """A line that a crash left unfinished is passed over."""
        history = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError, KeyError, AttributeError):
                figures = {name: math.nan if value is None else value for name, value in json.loads(line).items()}
                history.append((int(figures.pop("step")), figures))
        return history

    def keep_before(self, next_step: int) -> History:
        history = [(step, metrics) for step, metrics in self.read() if step < next_step]
        if self._path.exists():
            replace_text(self._path, "".join(metrics_line(*entry) for entry in history))
        return history
