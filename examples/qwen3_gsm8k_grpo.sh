#!/usr/bin/env bash
# GRPO on GSM8K with Qwen3-1.7B, on every GPU of this machine. Further arguments are passed on as settings,
# such as trainer.logger=[console,wandb]. DATA is the folder for the prepared data.
set -euo pipefail

data=${DATA:-data/gsm8k}
[ -f "$data/train.parquet" ] || python -m data_prep.gsm8k --local_save_dir "$data"

python -m trainer.main --config-name qwen3_gsm8k_grpo \
  data.train_files="$data/train.parquet" \
  data.val_files="$data/test.parquet" \
  "$@"
