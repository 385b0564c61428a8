#!/usr/bin/env bash
# From the clone, on storage that all nodes share:
#   CONF_FILE=smollm2_135m sbatch --nodes=4 examples/train.sbatch [key=value ...]
# Add what your site needs, such as --partition and --gpus-per-node. LOOMTRAIN names the clone from elsewhere.
#SBATCH --job-name=loomtrain
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Ten minutes before the time limit the run saves and ends with status 75. Its next turn goes on from there.
srun --cpu-bind=none "${LOOMTRAIN:-.}/train.sh" "$@"
status=$?
[ "$status" = 75 ] && exec scontrol requeue "$SLURM_JOB_ID"
exit "$status"
