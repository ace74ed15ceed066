"""One row of training data, in verl's layout."""

from typing import Any


def make_row(
    data_source: str, prompt: str, ground_truth: str, *, chat: bool = True, **extra_info: Any
) -> dict[str, Any]:
    """The prompt is one user message, or without `chat` a plain string."""
    return {
        "data_source": data_source,
        "prompt": [{"role": "user", "content": prompt}] if chat else prompt,
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": ground_truth},
        "extra_info": extra_info or None,  # parquet has no empty record
    }
