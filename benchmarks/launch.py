"""Runs the trainer as a user would, and reads its figures back."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def command(folder: Path, settings: dict[str, Any], module: str = "trainer.main") -> list[str]:
    overrides = [f"{key}={value}" for key, value in (settings | {"trainer.default_local_dir": folder}).items()]
    return [sys.executable, "-m", module, *overrides]


def train(folder: Path, settings: dict[str, Any], *flags: str, module: str = "trainer.main") -> list[dict[str, float]]:
    """Returns the lines of metrics.jsonl."""
    subprocess.run([*command(folder, settings, module), *flags], check=True)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
