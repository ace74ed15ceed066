#!/usr/bin/env bash
# R1-style training of Qwen2.5-1.5B on MATH, validated on MATH-500. Further arguments are passed on as settings.
# DATA is the folder for the prepared data.
set -euo pipefail

data=${DATA:-data}
[ -f "$data/math/train.parquet" ] || python -m data_prep.math --local_save_dir "$data/math"
[ -f "$data/math500/test.parquet" ] || python -m data_prep.math500 --local_save_dir "$data/math500"

python -m trainer.main --config-name qwen25_math_r1 \
  data.train_files="$data/math/train.parquet" \
  data.val_files="$data/math500/test.parquet" \
  "$@"
