#!/usr/bin/env bash
# Makes .venv/ with loomtrain in it, once, under a lock. An argument names extras: scripts/venv.sh dev,ray,s3
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
extras=${1:-}
stamp="$root/.venv/installed-$(cat "$root/pyproject.toml" "$root/constraints.txt" <(echo "$root") | cksum | cut -d' ' -f1)"
[ -e "$stamp-$extras" ] && exit 0

exec 9>"$root/.venv.lock"
python3 -c 'import fcntl, sys
sys.version_info >= (3, 11) or sys.exit("loomtrain needs Python 3.11 or later as python3.")
fcntl.flock(9, fcntl.LOCK_EX)'
[ -e "$stamp-$extras" ] && exit 0

echo "Setting up $root/.venv, which takes a few minutes, once." >&2
[ -x "$root/.venv/bin/pip" ] || python3 -m venv "$root/.venv"
cd "$root"
.venv/bin/python -m pip install -qq --constraint constraints.txt --editable ".${extras:+[$extras]}" >&2
touch "$stamp-" "$stamp-$extras"
