#!/usr/bin/env bash
# Submit this from the repository, which must be on storage that all nodes share:
#   CONF_FILE=smollm2_135m sbatch --nodes=4 examples/train.sbatch [key=value ...]
# To go on without nodes that fail, give sbatch --no-kill and the run trainer.min_nodes:
#   sbatch --nodes=8 --no-kill examples/train.sbatch trainer.min_nodes=6 parallel=auto
# Add the options that your cluster needs, such as --partition and --gpus-per-node.
# To submit from another directory, set LOOMTRAIN to the repository's path.
#SBATCH --job-name=loomtrain
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Ten minutes before the time limit the run saves a checkpoint and exits with status 75.
# The job is then requeued, and resumes from that checkpoint.
srun --no-kill --kill-on-bad-exit=0 --cpu-bind=none "${LOOMTRAIN:-.}/train.sh" "$@"
status=$?
[ "$status" = 75 ] && exec scontrol requeue "$SLURM_JOB_ID"
exit "$status"
