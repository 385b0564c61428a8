#!/usr/bin/env bash
# All that is worth doing first on a borrowed GPU, in under ten minutes and with no network: doctor, the CUDA tests,
# and the benchmark beside Trainer. Without a GPU it runs on the CPU. See docs/doctor.md.
#
#   scripts/gpu_check.sh --download [PYTHON_VERSION]   beforehand, with a network: fill build/wheels/
#   scripts/gpu_check.sh [FOLDER]                      results go to FOLDER, or $OUT, or build/gpu-check/
#
# PYTHON names the interpreter that has torch. TIME_LIMIT is in seconds.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$([ -x "$root/.venv/bin/python" ] && echo "$root/.venv/bin/python" || echo python3)}
wheels=$root/build/wheels
limit=${TIME_LIMIT:-560}

case ${1:-} in
  --download) exec "$python" "$root/scripts/wheels.py" download "$wheels" "${@:2}" ;;
  -*) sed -n '2,8s/^# \?//p' "$0"; exit 2 ;;
esac

out=${1:-${OUT:-$root/build/gpu-check}}
mkdir -p "$out" && out=$(cd "$out" && pwd) && work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
rm -f "$out"/{summary.txt,doctor.json,{install,doctor,tests,benchmark}.log}
python=$(command -v "$python" | xargs -d '\n' realpath --no-symlinks) || exit 2
export PYTHONPATH=$root/src:$work/site-packages${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 TMPDIR=$work
cd "$work"
failed=0

say() { echo "$*" | tee -a "$out/summary.txt"; }

# part TITLE LOG LEAST MOST COMMAND...: runs for MOST seconds at most, and not at all with fewer than LEAST left.
part() {
  local title=$1 log=$out/$2.log least=$3 most=$4 started=$SECONDS left=$((limit - SECONDS)) status
  shift 4
  ((left >= least)) || { say "$title: not run, with $left s left"; return; }
  timeout --kill-after=10 $((most < left ? most : left)) "$@" >>"$log" 2>&1 &
  trap "kill $!; wait; exit 130" INT TERM  # timeout leads a process group of its own, which Ctrl-C does not reach
  wait $!
  status=$?
  case $title:$status in
    *:0) status=passed ;;
    tests:5) status="none found" ;;
    *:124) status="FAILED, out of time" ;;
    *) status="FAILED with status $status" ;;
  esac
  say "$title: $status ($((SECONDS - started)) s)"
  [[ $status != FAILED* ]] || { failed=1; tail -n 20 "$log"; }
}

[ ! -d "$wheels" ] || part install install 1 $((limit / 4)) "$python" "$root/scripts/wheels.py" install "$wheels" "$work/site-packages"

part doctor doctor 1 $((limit / 2)) bash -c 'exec "$0" -m loomtrain doctor --json >"$1"' "$python" "$out/doctor.json"

# Only the files that have such tests: the others import packages that may not be here.
mapfile -t files < <(grep -rl --include='test_*.py' 'mark\.cuda' "$root/tests")
if ((${#files[@]})); then
  part tests tests 20 $((limit / 4)) "$python" -m pytest -m cuda -q -rs -p no:cacheprovider --basetemp "$work/tests" "${files[@]}"
  [ ! -e "$out/tests.log" ] || say "  $(tail -n 1 "$out/tests.log")"
else
  say "tests: none found"
fi

for workload in llama_1b classes masked llama lora; do
  part "benchmark $workload" benchmark 90 $((limit / 2)) "$python" "$root/benchmarks/offline.py" --only $workload
done
[ ! -e "$out/benchmark.log" ] || say "$(awk '/^(\||MFU, )/ && !seen[$0]++' "$out/benchmark.log")"
echo "The results are in $out"
exit $failed
