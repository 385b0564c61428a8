#!/usr/bin/env bash
# ./test.sh [pytest arguments]; `./test.sh -m slow` runs the long tests.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
"$root/scripts/venv.sh" dev,ray,s3
for argument; do [ -e "${argument%%::*}" ] && exec "$root/.venv/bin/python" -m pytest -c "$root/pyproject.toml" "$@"; done
cd "$root" && exec .venv/bin/python -m pytest --numprocesses=2 --dist=loadfile "$@"
