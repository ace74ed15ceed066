#!/usr/bin/env bash
# GRPO on GSM8K, on every GPU of this machine. Further arguments are passed on as settings.
set -euo pipefail

data=${DATA:-data/gsm8k}
[ -f "$data/train.parquet" ] || python -m data_prep.gsm8k --local_save_dir "$data"

python -m trainer.main \
  data.train_files="$data/train.parquet" \
  data.val_files="$data/test.parquet" \
  data.train_batch_size=256 \
  actor_rollout_ref.model.path=Qwen/Qwen2.5-1.5B-Instruct \
  actor_rollout_ref.rollout.n=8 \
  actor_rollout_ref.actor.ppo_mini_batch_size=64 \
  actor_rollout_ref.actor.use_kl_loss=true \
  trainer.total_epochs=2 \
  trainer.test_freq=10 \
  "$@"
