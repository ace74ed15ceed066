"""Trains a small model from nothing, first supervised and then by GRPO. Exits 1 unless its reward rises."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.launch import train, write_json
from benchmarks.toy_task import HELD_OUT_REWARD, prepare

LEAST_GAIN = 0.5


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.from_scratch", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rewards to this file")
    options = parser.parse_args()
    updates = {"actor_rollout_ref.actor.ppo_mini_batch_size": 8, "actor_rollout_ref.actor.use_kl_loss": True}
    with tempfile.TemporaryDirectory() as name:
        first, *_, last = train(Path(name) / "run", prepare(Path(name), options.device) | updates)
    before, after = first[HELD_OUT_REWARD], last[HELD_OUT_REWARD]
    if options.json:
        write_json(options.json, {"held_out_reward_before": before, "held_out_reward_after": after})
    rose = after - before >= LEAST_GAIN
    print(f"Held-out reward {before:.2f} -> {after:.2f}. Target, a gain of {LEAST_GAIN}: {'met' if rose else 'missed'}")
    sys.exit(not rose)


if __name__ == "__main__":
    main()
