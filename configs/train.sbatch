#!/bin/bash
#SBATCH --nodes=2
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=64
#SBATCH --requeue

# Uncomment to send SIGUSR1 five minutes before the time limit, if your script handles it:
##SBATCH --signal=USR1@300

# One launcher on each node, and one rank for each of its GPUs. SLURM's signals go straight to the launchers.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" rankrun train.py
