"""The steps that are timed."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.random_models import QWEN3_1_7B, SMALL, random_model, save, word_tokenizer
from rlcore.data.arithmetic import make_splits
from rlcore.data.records import make_row


@dataclass(frozen=True)
class Workload:
    """Every response has exactly `response_tokens`."""

    prompts: int
    samples: int
    prompt_tokens: int
    response_tokens: int
    kl_coefficient: float
    target: float | None  # times as fast as TRL
    shape: dict[str, Any] | None = None  # of a random model; None for SmolLM2-135M on the quickstart's prompts
    vocabulary: int = 0
    trl_micro_batch: int = 64

    def prepare(self, folder: Path, device: str, steps: int) -> tuple[str, list[dict[str, Any]]]:
        """The model's path and the rows."""
        count = self.prompts * steps
        if self.shape is None:
            return "HuggingFaceTB/SmolLM2-135M-Instruct", make_splits()["train"][:count]
        words = [f"w{index}" for index in range(self.vocabulary - 3)]
        tokenizer, rng = word_tokenizer(words), random.Random(0)
        torch.manual_seed(0)
        path = save(random_model(self.shape, tokenizer, device, torch.bfloat16), tokenizer, folder / "model")
        texts = (" ".join(rng.choices(words, k=self.prompt_tokens)) for _ in range(count))
        return path, [make_row("noise", text, "", chat=False) for text in texts]


WORKLOADS = {
    "smollm2-135m": Workload(8, 8, 64, 20, 0.0, target=2),
    "qwen3-1.7b": Workload(64, 4, 128, 512, 0.001, target=3, shape=QWEN3_1_7B, vocabulary=151936, trl_micro_batch=16),
    # The same code as the one above, at a size that checks the benchmark itself in a minute.
    "small": Workload(8, 4, 32, 32, 0.001, target=None, shape=SMALL, vocabulary=1024, trl_micro_batch=16),
}
