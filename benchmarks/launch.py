"""Runs the trainer as a user would, and reads its metrics back."""

import json
import multiprocessing
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def command(folder: Path, settings: dict[str, Any], module: str = "trainer.main") -> list[str]:
    overrides = [f"{key}={value}" for key, value in (settings | {"trainer.default_local_dir": folder}).items()]
    return [sys.executable, "-m", module, *overrides]


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_json(path: Path, content: Any) -> None:
    """Replaces the file in one step, so that a killed process never leaves half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    partial.replace(path)


def train(folder: Path, settings: dict[str, Any], *flags: str, module: str = "trainer.main") -> list[dict[str, float]]:
    """Returns the lines of metrics.jsonl."""
    subprocess.run([*command(folder, settings, module), *flags], check=True)
    return read_lines(folder / "metrics.jsonl")


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that nothing it allocated is still on the device for the next measurement."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
