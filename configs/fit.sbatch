#!/usr/bin/env bash
# One run on four GPUs that survives pre-emption and time limits:
#   sbatch configs/fit.sbatch --config comet --model.source MODEL --data.path IMAGES --run_dir RUN
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue

srun sfda fit "$@"
status=$?
if [ "$status" -eq 138 ]; then  # 128 + SIGUSR1: saved ahead of the time limit.
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
