"""Trains a small model from nothing, first supervised and then by GRPO. Exits 1 unless its reward rises.

The task is to reverse four digits. In the supervised data most answers copy them instead, so the model
learns both behaviours and prefers the wrong one. GRPO, which sees only the reward, has to turn that round.
"""

import argparse
import random
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.launch import train
from benchmarks.random_models import SMALL, random_qwen3, save, word_tokenizer
from rlcore.data.files import write_splits
from rlcore.data.records import make_row

DIGITS = "0123456789"
SHARE_REVERSED = 0.25
LEAST_GAIN = 0.5


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> float:
    return float(solution_str.split() == ground_truth.split())


def supervise(questions: list[tuple[str, ...]], device: str, folder: Path, steps: int = 300) -> str:
    torch.manual_seed(0)
    rng, tokenizer = random.Random(0), word_tokenizer([*DIGITS, "="])
    model = random_qwen3(SMALL, tokenizer, device, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        texts = [
            " ".join([*digits, "=", *(digits[::-1] if rng.random() < SHARE_REVERSED else digits), "<eos>"])
            for digits in rng.sample(questions, 64)
        ]
        ids = tokenizer(texts, return_tensors="pt")["input_ids"].to(device)
        labels = ids.clone()
        labels[:, :5] = -100  # the question is not trained on
        loss = model(ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    print(f"Supervised for {steps} steps, to a loss of {loss.item():.3f}.")
    return save(model, tokenizer, folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.from_scratch", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    questions = list(product(DIGITS, repeat=4))
    random.Random(0).shuffle(questions)
    splits = {"train": questions[256:], "test": questions[:256]}
    rows: dict[str, Any] = {
        split: [make_row("reverse", f"{' '.join(q)} =", " ".join(q[::-1]), chat=False) for q in chosen]
        for split, chosen in splits.items()
    }
    with tempfile.TemporaryDirectory() as name:
        training, validation = write_splits(name, rows)
        settings = {
            "data.train_files": training,
            "data.val_files": validation,
            "data.train_batch_size": 16,
            "data.max_prompt_length": 8,
            "data.max_response_length": 8,
            "actor_rollout_ref.model.path": supervise(splits["train"], device, Path(name) / "model"),
            "actor_rollout_ref.rollout.n": 8,
            "actor_rollout_ref.actor.ppo_mini_batch_size": 8,
            "actor_rollout_ref.actor.use_kl_loss": True,
            "actor_rollout_ref.actor.optim.lr": 1e-4,
            "custom_reward_function.path": __file__,
            "trainer.device": device,
            "trainer.total_training_steps": 20,
            "trainer.test_freq": 20,
        }
        first, *_, last = train(Path(name) / "run", settings)
    before, after = (line["val-core/reverse/reward/mean@1"] for line in (first, last))
    rose = after - before >= LEAST_GAIN
    print(f"Held-out reward {before:.2f} -> {after:.2f}. Target, a gain of {LEAST_GAIN}: {'met' if rose else 'missed'}")
    sys.exit(not rose)


if __name__ == "__main__":
    main()
