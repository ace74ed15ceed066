"""Times a launch on a large data set up to its first finished step, and takes the driver's peak memory.

The rows are a given file's, numbered and repeated. The model is small and random, with a real tokenizer.
Exits 1 if the largest size misses 60 s or 2 GB.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoTokenizer

from benchmarks.launch import command
from benchmarks.random_models import SMALL, random_model, save

TARGET_SECONDS, TARGET_GB = 60, 2


def write_rows(source: Path, count: int, target: Path) -> None:
    """No two prompts are alike."""
    table = pq.read_table(source)
    rows = (
        row | {"prompt": [{"role": "user", "content": f"Problem {number}. {row['prompt'][-1]['content']}"}]}
        for number, row in zip(range(count), cycle(table.to_pylist()))
    )
    with pq.ParquetWriter(target, table.schema) as writer:
        while block := list(islice(rows, 50_000)):
            writer.write_table(pa.Table.from_pylist(block, table.schema))


def measure(model: str, data: Path, limit: int, folder: Path) -> tuple[float, float]:
    """Seconds and gigabytes."""
    settings = {
        "actor_rollout_ref.model.path": model,
        "actor_rollout_ref.rollout.n": 2,
        "data.train_files": data,
        "data.train_batch_size": 2,
        "data.max_prompt_length": limit,
        "data.max_response_length": 4,
        "data.filter_overlong_prompts": True,
        "trainer.total_training_steps": 1,
        "trainer.device": "cpu",
    }
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command(folder, settings), stdout=subprocess.DEVNULL) as driver:
        while not (folder / "metrics.jsonl").exists():
            if driver.poll() is not None:
                sys.exit("The launch failed.")
            status = Path(f"/proc/{driver.pid}/status").read_text()
            peak = max([peak, *(int(line.split()[1]) for line in status.splitlines() if line.startswith("VmHWM"))])
            time.sleep(0.1)
        return time.perf_counter() - start, peak * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loading", description=__doc__)
    parser.add_argument("file", type=Path, help="a parquet file from data_prep, such as GSM8K's")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 250_000, 500_000, 1_000_000])
    parser.add_argument("--max_prompt_length", type=int, default=512)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder, tokenizer = Path(name), AutoTokenizer.from_pretrained(options.tokenizer)
        model = save(random_model(SMALL, tokenizer, "cpu", torch.float32), tokenizer, folder / "model")
        for count in sorted(options.rows):
            write_rows(options.file, count, folder / "rows.parquet")
            seconds, gigabytes = measure(model, folder / "rows.parquet", options.max_prompt_length, folder / str(count))
            print(f"{count:>10,} rows: {seconds:5.1f} s, {gigabytes:.2f} GB", flush=True)
    met = seconds <= TARGET_SECONDS and gigabytes <= TARGET_GB
    print(f"Target, {TARGET_SECONDS} s and {TARGET_GB} GB: {'met' if met else 'missed'}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
