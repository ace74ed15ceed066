"""Helpers for tests that save, damage and load checkpoints."""

from pathlib import Path

FIXTURE = Path(__file__).parents[1] / "fixtures/format_1"


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def save_in_pieces(worker):
    """For `ReusableWorker.run`. A tiny model always has room for a full copy, so its plan would not ask for this."""
    worker._checkpointing.in_pieces = True
