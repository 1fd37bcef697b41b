#!/usr/bin/env bash
# The batch script: one trainer on each node. It starts in the folder that holds the shipped code.
set -uo pipefail

# Since Slurm 22.05, srun does not inherit --cpus-per-task. The first host to exit must not take
# down one that is still saving, so the others get five minutes.
srun --ntasks-per-node=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  --label --kill-on-bad-exit=0 --wait=300 bash code/launch/lib/train.sh
status=$?
echo "$status" >"$SLURM_JOB_ID.status"
exit "$status"
