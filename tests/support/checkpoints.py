"""Helpers for tests that save, damage and load checkpoints."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.workers import read_lines

FIXTURE = Path(__file__).parents[1] / "fixtures/format_1"


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def save_in_pieces(worker):
    """For `ReusableWorker.run`. A tiny model always has room for a full copy, so its plan would not ask for this."""
    worker.trainer._checkpointing.in_pieces = True


def saved(folder):
    return sorted(path.name.removeprefix("global_step_") for path in folder.glob("global_step_*"))


def weights(folder):
    return load_file(folder / "final/model.safetensors")


def figures(folder):
    lines = read_lines(folder / "metrics.jsonl")
    return [{name: v for name, v in line.items() if not name.startswith(("timing", "perf"))} for line in lines]


def assert_same_run(resumed, unbroken):
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=0, rtol=0)
    assert figures(resumed) == figures(unbroken)
