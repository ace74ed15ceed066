"""The steps that are timed."""

import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import long_tail, noise_reward
from benchmarks.launch import train
from benchmarks.random_models import QWEN3_1_7B, QWEN25_1_5B, SMALL, SPECIAL_TOKENS, random_model, word_tokenizer
from rlcore.data.built_in.arithmetic import make_splits
from rlcore.data.files import write_splits
from rlcore.data.records import make_row
from rlcore.seeds import derive_seed

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {
    "qwen3-1.7b": (QWEN3_1_7B, 151936),
    "qwen2.5-1.5b": (QWEN25_1_5B, 151936),
    "small": (SMALL, 1024),
    "small-qwen2": (SMALL | {"model_type": "qwen2"}, 1024),
}
_CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    """Every response has `response_tokens`, or with `median` a log-normal length up to that."""

    prompts: int
    samples: int
    prompt_tokens: int
    response_tokens: int
    median: int | None = None
    kl_coefficient: float = 0.0
    mini_batch: int | None = None  # in prompts
    passes: int = 1
    peer_prompts: int | None = None  # where a peer's whole step would take too long or not fit, it does this many
    peer_micro_batch: int = 16

    def lengths(self, prompts: int, step: int = 0) -> list[int]:
        """Those of the first responses of a step, which counts from 0."""
        groups = range(step * self.prompts, step * self.prompts + prompts)
        seeds = (derive_seed(0, "sample", group, i) for group in groups for i in range(self.samples))
        most = self.response_tokens
        return [long_tail.drawn_length(seed, self.median, most) if self.median else most for seed in seeds]

    def rows(self, shape: str | None, steps: int) -> Rows:
        """With no `shape`, the quickstart's."""
        if shape is None:
            return make_splits()["train"][: self.prompts * steps]
        words, rng = made_up_words(shape), random.Random(0)
        texts = (" ".join(rng.choices(words, k=self.prompt_tokens)) for _ in range(self.prompts * steps))
        return [make_row("noise", text, "", chat=False) for text in texts]

    def train(self, model: str, rows: Rows, folder: Path, more: dict[str, Any]) -> list[dict[str, float]]:
        """Through the real trainer. Returns each step's metrics."""
        roles = {
            "model.path": model,
            "model.tokenizer_path": tokenizer_path(model),
            "rollout.n": self.samples,
            "rollout.ignore_eos": True,
            "actor.ppo_mini_batch_size": self.mini_batch or self.prompts,
            "actor.ppo_epochs": self.passes,
            "actor.use_kl_loss": True,
            "actor.kl_loss_coef": self.kl_coefficient,
        }
        settings = {f"actor_rollout_ref.{key}": value for key, value in roles.items()} | {
            "data.train_files": next(iter(write_splits(str(folder), {"train": rows}))),
            "data.shuffle": False,
            "data.train_batch_size": self.prompts,
            "data.max_prompt_length": self.prompt_tokens,
            "data.max_response_length": self.response_tokens,
            "custom_reward_function.path": noise_reward.__file__,
            "trainer.total_epochs": 1,
            "trainer.n_gpus_per_node": 1,
        }
        os.environ[long_tail.MEDIAN_VARIABLE] = str(self.median)
        return train(folder / "run", settings | more, module=long_tail.__name__ if self.median else "trainer.main")


def write_model(shape: str | None, folder: Path, device: str, known_words: Sequence[str] = ()) -> str:
    """Returns its path. With no `shape`, that of the quickstart's model.

    The vocabulary has as many of `known_words` as fit, and made-up words for the rest.
    """
    if shape is None:
        return PRETRAINED
    made_up = made_up_words(shape)
    words = [word for word in dict.fromkeys([*known_words, *made_up]) if word not in SPECIAL_TOKENS]
    tokenizer = word_tokenizer(words[: len(made_up)])
    tokenizer.chat_template = _CHAT_TEMPLATE
    torch.manual_seed(0)
    random_model(SHAPES[shape][0], tokenizer, device, torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(tokenizer_path(str(folder)))
    return str(folder)


def tokenizer_path(model: str) -> str:
    """Beside a Qwen2 config, transformers would rebuild a made-up tokenizer as Qwen2's own."""
    return model if model == PRETRAINED else f"{model}/tokenizer"


def made_up_words(shape: str) -> list[str]:
    return [f"w{index}" for index in range(SHAPES[shape][1] - len(SPECIAL_TOKENS))]


WORKLOADS = {
    "uniform": Workload(64, 4, 128, 512),
    "long-prompt": Workload(32, 8, 1024, 128),
    "long-tail": Workload(64, 8, 128, 4096, median=300, peer_prompts=8, peer_micro_batch=4),
    "run-1": Workload(1024, 3, 100, 1024, kl_coefficient=0.001, mini_batch=80, peer_prompts=80, peer_micro_batch=12),
    # An eighth of the R1 recipe's step, on a single GPU, so the model is not sharded.
    "run-3": Workload(1, 14, 1024, 2048, kl_coefficient=1e-5, passes=3, peer_micro_batch=2),
    "quickstart": Workload(8, 8, 64, 20, peer_micro_batch=64),
    # It checks the benchmark itself in a minute.
    "small": Workload(8, 4, 32, 48, median=12, kl_coefficient=0.001, peer_prompts=4),
}
