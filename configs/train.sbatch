#!/bin/bash
#SBATCH --nodes=2
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=64
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@300

# Five minutes before the time limit, the ranks get SIGUSR1, on which the script should save and exit. rankrun
# then requeues the job. Keep checkpoints under os.environ["RANKRUN_JOB_ID"], which stays the same, and resume
# from there. If your script has no handler, leave out --signal. If it cannot resume, leave out --requeue too.

# One launcher on each node, and one rank for each of its GPUs. SLURM's signals go straight to the launchers.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" rankrun --requeue train.py
