"""A task that a small model learns in seconds: reverse three digits, ramble for a while, and end with a stop.

In the supervised data most answers copy the digits instead, so the model learns both behaviours and prefers the
wrong one. Reinforcement learning, which sees only the reward, has to turn that round.
"""

import random
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks import toy_rewards
from benchmarks.random_models import SMALL, random_model, save, word_tokenizer
from rlcore.data.files import write_splits
from rlcore.data.records import make_row

DIGITS, FILLERS = "0123456789", ["so", "well", "then", "thus", "hence", "yes"]
HELD_OUT_REWARD = "val-core/held_out/reward/mean@1"
_SHARE_RIGHT, _CHANCE_TO_GO_ON, _SUPERVISED_STEPS = 0.25, 0.75, 300


def prepare(folder: Path, device: str = "cpu") -> dict[str, Any]:
    """Writes the data and a supervised model. Returns the settings of a GRPO run that learns."""
    questions = all_questions()

    def rows(source: str, chosen: list[tuple[str, ...]]) -> list[dict[str, Any]]:
        texts = ((f"{' '.join(digits)} =", " ".join(reversed(digits))) for digits in chosen)
        return [make_row(source, *text, chat=False, index=index) for index, text in enumerate(texts)]

    splits = {"train": rows("training", questions[256:]), "test": rows("held_out", questions[:256])}
    return grpo_settings(splits, supervise(questions[256:], reverse_or_copy, device, folder / "model"), folder, device)


def all_questions() -> list[tuple[str, ...]]:
    questions = list(product(DIGITS, repeat=3))
    random.Random(0).shuffle(questions)
    return questions


def grpo_settings(splits: dict[str, list[dict[str, Any]]], model: str, folder: Path, device: str) -> dict[str, Any]:
    """Writes the training and the validation rows of `splits` to `folder`."""
    training, validation = write_splits(str(folder), splits)
    return {
        "data.train_files": training,
        "data.val_files": validation,
        "data.train_batch_size": 16,
        "data.max_prompt_length": 8,
        "data.max_response_length": 24,
        "actor_rollout_ref.model.path": model,
        "actor_rollout_ref.rollout.n": 8,
        "actor_rollout_ref.rollout.val_kwargs.temperature": 1,
        "actor_rollout_ref.actor.optim.lr": 1e-4,
        "custom_reward_function.path": toy_rewards.__file__,
        "reward.num_workers": 1,
        "trainer.device": device,
        "trainer.n_gpus_per_node": 1,
        "trainer.total_training_steps": 30,
        "trainer.test_freq": 5,
    }


def reverse_or_copy(digits: tuple[str, ...], rng: random.Random) -> list[str]:
    return [*digits, "=", *(reversed(digits) if rng.random() < _SHARE_RIGHT else digits)]


def supervise(
    questions: list[tuple[str, ...]],
    example: Callable[[tuple[str, ...], random.Random], list[str]],
    device: str,
    folder: Path,
) -> str:
    """Trains and saves a new model. `example` gives a question's four words and its answer, which is then drawn out."""
    torch.manual_seed(0)
    rng, tokenizer = random.Random(0), word_tokenizer([*DIGITS, *FILLERS, "=", "."])
    model = random_model(SMALL, tokenizer, device, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _SUPERVISED_STEPS)

    def text(digits: tuple[str, ...]) -> str:
        words = example(digits, rng)
        while rng.random() < _CHANCE_TO_GO_ON:
            words.append(rng.choice(FILLERS))
        return " ".join([*words, ".", "<eos>"])

    for _ in range(_SUPERVISED_STEPS):
        texts = list(map(text, rng.sample(questions, 48)))
        ids = tokenizer(texts, return_tensors="pt", padding=True, truncation=True, max_length=20)["input_ids"].to(
            device
        )
        labels = ids.masked_fill(ids == tokenizer.pad_token_id, -100)
        labels[:, :4] = -100  # the question is not trained on
        model(ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return save(model, tokenizer, folder)
