"""Times the report and the monitor on a run whose steps are repeated up to 10,000. Exits 1 on a missed target."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path
from statistics import fmean

from benchmarks.launch import read_lines
from trainer.checkpoints.run_layout import stored_settings
from trainer.health.detectors import replay
from trainer.observability.metrics_file import MetricsFile

STEPS, MOST_SECONDS, MOST_MEGABYTES, MOST_SHARE = 10_000, 10, 5, 0.01


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a real run")
    source = parser.parse_args().run
    lines = [line for line in read_lines(source / "metrics.jsonl") if line["step"]]
    with tempfile.TemporaryDirectory() as name:
        for file in ("config.yaml", "answers.json"):
            shutil.copy(source / file, name)
        repeated = (json.dumps(line | {"step": step}) + "\n" for step, line in zip(range(1, STEPS + 1), cycle(lines)))
        (metrics := Path(name) / "metrics.jsonl").write_text("".join(repeated), encoding="utf-8")
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "trainer.report", name], check=True, stdout=subprocess.DEVNULL)
        seconds, megabytes = time.perf_counter() - start, (Path(name) / "report.html").stat().st_size / 1e6
        history, settings, start = MetricsFile(metrics).read(), stored_settings(source), time.perf_counter()
        replay(history, settings)
        detecting = (time.perf_counter() - start) / STEPS
    measuring, step = (fmean(line[f"timing_s/{phase}"] for line in lines) for phase in ("health", "step"))
    share = (measuring + detecting) / step
    print(f"A report of {STEPS:,} steps takes {seconds:.1f} s and {megabytes:.2f} MB.")
    print(f"The monitor takes {1000 * (measuring + detecting):.1f} ms of a step of {step:.2f} s: {share:.2%}.")
    sys.exit(seconds >= MOST_SECONDS or megabytes >= MOST_MEGABYTES or share >= MOST_SHARE)


if __name__ == "__main__":
    main()
