"""A small task that needs a tool: products that a small model cannot work out."""

import random
from typing import Any

from rlcore.data.arithmetic import DATA_SOURCE
from rlcore.data.records import make_row

_SIZES = {"train": 2048, "test": 64}
_EXAMPLE = (412, 37)


def make_splits() -> dict[str, list[dict[str, Any]]]:
    """Generates distinct products of a three-digit and a two-digit number. Each prompt has one worked example."""
    pairs = [(first, second) for first in range(101, 1000) for second in range(12, 100) if (first, second) != _EXAMPLE]
    chosen = iter(random.Random(0).sample(pairs, sum(_SIZES.values())))
    splits: dict[str, list[dict[str, Any]]] = {split: [] for split in _SIZES}
    for split, size in _SIZES.items():
        for index in range(size):
            first, second = next(chosen)
            row = make_row(DATA_SOURCE, _question(first, second), str(first * second), split=split, index=index)
            splits[split].append(row | {"prompt": [*_worked_example(), *row["prompt"]]})
    return splits


def _question(first: int, second: int) -> str:
    return f"What is {first} * {second}?"


def _worked_example() -> list[dict[str, Any]]:
    first, second = _EXAMPLE
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": f"{first} * {second}"}}}
    return [
        {"role": "user", "content": _question(first, second)},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(first * second)},
        {"role": "assistant", "content": f"The answer is {first * second}."},
    ]
