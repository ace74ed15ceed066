"""Makes the records that data files hold."""

from typing import Any


def make_row(
    data_source: str, prompt: Any, ground_truth: Any, /, *, chat: bool = True, **extra_info: Any
) -> dict[str, Any]:
    """The prompt becomes one user message, or without `chat` is stored as it is."""
    return {
        "data_source": data_source,
        "prompt": [{"role": "user", "content": prompt}] if chat else prompt,
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": ground_truth},
        "extra_info": extra_info or None,  # parquet has no empty record
    }
