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

# Runs as each task: `run_task FILE COMMAND...`. The first task writes its status to the file.
# That is the status of the run, whereas srun's is that of any node that was lost on the way.
run_task() {
  local status_file=$1
  shift
  [ "$SLURM_PROCID" = 0 ] || exec "$@"

  "$@" &
  local run=$!
  for signal in USR1 TERM INT HUP; do
    trap "kill -$signal $run" "$signal"
  done
  while kill -0 "$run" 2> /dev/null; do
    wait "$run"  # which a signal ends early
  done
  wait "$run"
  local status=$?
  echo "$status" > "$status_file"
  return "$status"
}

status_file=$(mktemp -p "$PWD" .loomtrain-status-XXXXXX) || exit 1
trap 'rm -f "$status_file"' EXIT
srun --no-kill --kill-on-bad-exit=0 --cpu-bind=none \
  bash -c "$(declare -f run_task)"'; run_task "$@"' task \
  "$status_file" "${LOOMTRAIN:-.}/train.sh" "$@"
status=$?
[ -s "$status_file" ] && status=$(cat "$status_file")
rm -f "$status_file"

# Ten minutes before the time limit the run saves a checkpoint and exits with status 75.
# The job is then requeued, and resumes from that checkpoint.
if [ "$status" = 75 ]; then
  job=$SLURM_JOB_ID
  # One task of an array has the id of the whole array, and would requeue all the others.
  [ -n "${SLURM_ARRAY_JOB_ID:-}" ] && job=${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}
  exec scontrol requeue "$job"
fi
exit "$status"
