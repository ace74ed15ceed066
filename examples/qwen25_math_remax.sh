#!/usr/bin/env bash
# Pipelined ReMax with Qwen2.5-1.5B on GSM8K and MATH, on four GPUs. Further arguments are passed on as settings.
# DATA is the folder for the prepared data.
set -euo pipefail

data=${DATA:-data}
[ -f "$data/gsm8k_boxed/train.parquet" ] || python -m data_prep.gsm8k --boxed --local_save_dir "$data/gsm8k_boxed"
[ -f "$data/math/train.parquet" ] || python -m data_prep.math --local_save_dir "$data/math"
[ -f "$data/math500/test.parquet" ] || python -m data_prep.math500 --local_save_dir "$data/math500"

python -m trainer.main --config-name qwen25_math_remax \
  data.train_files="['$data/gsm8k_boxed/train.parquet','$data/math/train.parquet']" \
  data.val_files="['$data/gsm8k_boxed/test.parquet','$data/math500/test.parquet']" \
  "$@"
