"""Trains a tiny model for many steps, with validation and checkpoints, and shows that memory stays flat.

Exits 1 if the driver, the workers or Ray's object store grows by over 20 MB from the second fifth to the last.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
import torch

from benchmarks.launch import command
from benchmarks.random_models import SMALL, random_model, save, word_tokenizer
from rlcore.data.files import write_splits
from rlcore.data.records import make_row

MOST_GROWTH_MB = 20
_TINY = SMALL | {"hidden_size": 32, "intermediate_size": 64}


def megabytes(driver: psutil.Process) -> dict[str, float]:
    """The object store is shared memory, which is resident once it has been used. The others are without it."""
    figures = {"driver": 0.0, "workers": 0.0, "object store": 0.0}
    for process in [driver, *driver.children(recursive=True)]:
        name, memory = process.name(), process.memory_info()
        if process == driver or name.startswith("ray::Host"):
            figures["driver" if process == driver else "workers"] += (memory.rss - memory.shared) / 1e6
        elif name == "raylet":
            files = Path(f"/proc/{process.pid}/fd").iterdir()
            figures["object store"] += (
                sum(f.stat().st_blocks * 512 for f in files if "plasma" in str(f.readlink())) / 1e6
            )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps
    samples = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        folder, tokenizer = Path(name), word_tokenizer([str(number) for number in range(60)])
        # Long prompts make a batch large enough to go through the object store.
        rows = [
            make_row("noise", " ".join(str(row * i % 60) for i in range(400)), "0", chat=False) for row in range(32)
        ]
        (data,) = write_splits(name, {"train": rows})
        settings = {
            "actor_rollout_ref.model.path": save(
                random_model(_TINY, tokenizer, "cpu", torch.float32), tokenizer, folder / "m"
            ),
            "actor_rollout_ref.rollout.n": 32,
            "data.train_files": data,
            "data.val_files": data,
            "data.train_batch_size": 2,
            "data.max_response_length": 4,
            "custom_reward_function.path": Path(__file__).with_name("noise_reward.py"),
            "trainer.total_training_steps": steps,
            "trainer.test_freq": 25,
            "trainer.save_freq": 10,
            "trainer.max_actor_ckpt_to_keep": 2,
            "trainer.n_gpus_per_node": 2,
            "trainer.device": "cpu",
        }
        with psutil.Popen(command(folder / "run", settings), stdout=subprocess.DEVNULL) as driver:
            while driver.poll() is None:
                time.sleep(0.5)
                with suppress(psutil.Error, OSError):  # a process or a file may go while it is read
                    if 0 < (done := len(list(folder.glob("run/rollouts/*")))) < steps:
                        samples[done * 5 // steps].append(megabytes(driver))
        if driver.returncode:
            sys.exit("The launch failed.")
    growths = []
    for part in samples[0][0]:
        fifths = [median(sample[part] for sample in samples[fifth]) for fifth in range(5)]
        print(f"{part:<13} MB in each fifth of {steps} steps: {', '.join(f'{size:.1f}' for size in fifths)}")
        growths.append(fifths[4] - fifths[1])
    sys.exit(max(growths) > MOST_GROWTH_MB)


if __name__ == "__main__":
    main()
