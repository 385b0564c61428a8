#!/usr/bin/env bash
# [CONF_FILE=recipe-or-path] [COMPILE=1] [TRAIN_ITERS=n] ./train.sh [key=value ...]
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
python=$(python3 "$root/scripts/choose_python.py")
[ -n "$python" ] || { "$root/scripts/venv.sh"; python="$root/.venv/bin/python"; }
[ "${COMPILE:-0}" = 1 ] && command=compile || command=train
exec "$python" -m loomtrain "$command" "$@"
