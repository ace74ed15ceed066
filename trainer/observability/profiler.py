"""Writes a step's trace in Chrome's JSON format, which Perfetto opens."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlcore.errors import writing_files
from rlcore.settings.schema.trainer import TrainerSettings
from rlcore.spans import Span, Spans
from workers.cluster.group import WorkerGroup

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Profiler:
    settings: TrainerSettings
    folder: Path
    driver: Spans
    groups: Callable[[], Mapping[str, WorkerGroup]]  # returns the running worker groups, by name

    @contextmanager
    def __call__(self, step: int) -> Iterator[None]:
        if step not in self.settings.profile_steps:
            yield
            return
        groups = self.groups()
        with writing_files(self.folder):
            self.folder.mkdir(exist_ok=True)
        for name, group in groups.items():
            operators = self.folder / f"step_{step}_{name.replace(' ', '_')}"
            group.start_trace(operators if self.settings.profile_operators else None)
        self.driver.start()
        yield
        spans = {"driver": self.driver.stop()}
        for name, group in self.groups().items():
            spans |= {f"{name} {rank}": worker_spans for rank, worker_spans in enumerate(group.stop_trace())}
        path = self.folder / f"step_{step}.json"
        with writing_files(path):
            path.write_text(json.dumps({"traceEvents": list(_events(spans))}), encoding="utf-8")
        logger.info(f"The trace of step {step} is in {path}. Open it at https://ui.perfetto.dev")


def _events(spans: Mapping[str, list[Span]]) -> Iterator[dict[str, Any]]:
    """Yields the trace events. Spans on one track must nest, so a partial overlap moves to another track."""
    origin = min(start for process_spans in spans.values() for _, start, _ in process_spans)
    for process, (title, process_spans) in enumerate(spans.items(), 1):
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}}
        tracks: list[list[int]] = []  # for each track, the end times of the open spans, outermost first
        times = [
            (round(1e6 * (start - origin)), round(1e6 * (end - origin)), name) for name, start, end in process_spans
        ]
        for start, end, name in sorted(times, key=lambda span: (span[0], -span[1])):
            tracks = [[other for other in ends if other > start] for ends in tracks]
            track = next((at for at, ends in enumerate(tracks) if not ends or end <= ends[-1]), len(tracks))
            if track == len(tracks):
                tracks.append([])
            tracks[track].append(end)
            yield {"ph": "X", "name": name, "pid": process, "tid": track + 1, "ts": start, "dur": end - start}
