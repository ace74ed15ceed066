#!/usr/bin/env bash
# Submits a run to a Ray cluster whose nodes have rlcore[cluster] installed and mount $SHARED.
# The folder above this one is shipped with the job, and the reward file with it.
#   SHARED=/mnt/shared examples/cluster/ray_job.sh [key=value ...]
set -euo pipefail
: "${SHARED:?set SHARED to a folder that every node mounts}"

# `ray job stop` sends SIGTERM, and SIGKILL after this many seconds. A checkpoint is written in between.
ray job submit --address "${RAY_API_SERVER_ADDRESS:-http://127.0.0.1:8265}" \
  --working-dir "$(dirname "$0")/.." \
  --runtime-env-json '{"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "600"}}' \
  -- python -m trainer.main --config-name grpo \
  actor_rollout_ref.model.path="$SHARED/models/Qwen2.5-1.5B-Instruct" \
  data.train_files="$SHARED/data/gsm8k/train.parquet" \
  data.val_files="$SHARED/data/gsm8k/test.parquet" \
  trainer.plugins=variety_reward.py reward.weights.accuracy=1 reward.weights.variety=0.2 \
  trainer.default_local_dir="$SHARED/runs/grpo" \
  trainer.nnodes=2 \
  "$@"
