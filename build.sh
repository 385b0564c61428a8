#!/usr/bin/env bash
# Leaves a wheel in build/.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
python3 -m pip wheel -qq --no-deps --wheel-dir "$root/build" "$root"
ls "$root"/build/*.whl
