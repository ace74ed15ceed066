#!/usr/bin/env bash
# One run on several Slurm nodes. It saves when its time is nearly up, and goes on when it is requeued.
#   sbatch examples/cluster/slurm.sbatch [key=value ...]
# Submit it from a folder that every node mounts, with the environment active.
#SBATCH --job-name=rlcore
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# This script runs on the first node, which becomes Ray's head.
head=$(hostname --ip-address | cut -d' ' -f1)
export RAY_ADDRESS=$head:6379 RAY_USAGE_STATS_ENABLED=0
ray start --head --node-ip-address "$head" --port 6379 --include-dashboard=false || exit
others=$((SLURM_JOB_NUM_NODES - 1))
if [ "$others" -gt 0 ]; then
  srun --nodes "$others" --ntasks "$others" --exclude "$SLURMD_NODENAME" ray start --address "$RAY_ADDRESS" --block &
fi

python -m trainer.main --config-name grpo \
  trainer.nnodes="$SLURM_JOB_NUM_NODES" trainer.ray_wait_register_center_timeout=300 "$@" &
driver=$!

# The driver alone gets the signal, since it needs the workers to save.
trap 'kill -TERM $driver; wait $driver; scontrol requeue "$SLURM_JOB_ID"' USR1
wait $driver
