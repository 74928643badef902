#!/bin/bash
# One shard of a sweep per array task. The array must count from 0, without gaps:
#   sbatch --array 0-15 sweep.sbatch SWEEP --data_root DIR [other flags of sfda sweep]
#SBATCH --job-name sfda-sweep
#SBATCH --array 0-7
#SBATCH --ntasks 1
#SBATCH --gpus 1
#SBATCH --cpus-per-task 8
#SBATCH --mem 32G
#SBATCH --time 12:00:00

# At the time limit, SIGTERM makes the current run save a checkpoint.
exec srun sfda sweep "$@" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"
