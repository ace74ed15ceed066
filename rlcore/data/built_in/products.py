"""A small task that needs a tool: products that a small model cannot work out."""

import random
from typing import Any

from rlcore.data.built_in.arithmetic import DATA_SOURCE
from rlcore.data.records import make_row

_SIZES = {"train": 2048, "test": 64}
_EXAMPLE = (412, 37)
# An untrained model copies the worked example for the first of these, and for the others makes up tools or arguments.
_QUESTIONS = (
    "What is {} times {}?",
    "Multiply {} by {}.",
    "Find the product of {} and {}.",
    "A crate holds {} apples. How many apples are in {} crates?",
    "A ticket costs {} dollars. What do {} tickets cost?",
)


def make_splits() -> dict[str, list[dict[str, Any]]]:
    """Generates distinct products of a three-digit and a two-digit number. Each prompt has one worked example."""
    pairs = [(first, second) for first in range(101, 1000) for second in range(12, 100) if (first, second) != _EXAMPLE]
    chosen = iter(random.Random(0).sample(pairs, sum(_SIZES.values())))
    splits: dict[str, list[dict[str, Any]]] = {split: [] for split in _SIZES}
    for split, size in _SIZES.items():
        for index in range(size):
            first, second = next(chosen)
            question = _QUESTIONS[index % len(_QUESTIONS)].format(first, second)
            row = make_row(DATA_SOURCE, question, str(first * second), split=split, index=index)
            splits[split].append(row | {"prompt": [*_worked_example(), *row["prompt"]]})
    return splits


def _worked_example() -> list[dict[str, Any]]:
    first, second = _EXAMPLE
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": f"{first} * {second}"}}}
    return [
        {"role": "user", "content": f"What is {first} * {second}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(first * second)},
        {"role": "assistant", "content": f"The answer is {first * second}."},
    ]
