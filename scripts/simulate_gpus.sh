#!/usr/bin/env bash
# Runs `loomtrain ARGS...` on N simulated GPUs, with real values:
#
#   scripts/simulate_gpus.sh 2 verify my.yaml trainer.accelerator=cuda trainer.devices=2
#
# On first use it installs torch's CUDA build in $SIMULATED_GPU_CACHE, or else under ~/.cache/.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
if [ $# -lt 2 ]; then
  echo "Usage: $0 N ARGS..., which runs \`loomtrain ARGS...\` on N simulated GPUs." >&2
  exit 2
fi
gpus=$1
shift

python=$(python3 "$root/scripts/choose_python.py")
if [ -z "$python" ]; then
  "$root/scripts/venv.sh"
  python=$root/.venv/bin/python
fi
export PYTHONPATH=$root/tests${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -m simulated_gpu "$gpus" -m loomtrain "$@"
