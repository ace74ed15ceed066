"""One row of training data, in verl's layout."""

from typing import Any


def make_row(data_source: str, prompt: str, ground_truth: str, **extra_info: Any) -> dict[str, Any]:
    return {
        "data_source": data_source,
        "prompt": [{"role": "user", "content": prompt}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": ground_truth},
        "extra_info": extra_info,
    }
