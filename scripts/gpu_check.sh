#!/usr/bin/env bash
# All that is worth doing first on a borrowed GPU, in under ten minutes and with no network: doctor,
# Qwen2.5-1.5B beside Trainer, the CUDA tests, and more benchmarks. Without a GPU it uses the CPU.
#
#   scripts/gpu_check.sh --download [PYTHON_VERSION]   with a network: fill build/wheels/
#   scripts/gpu_check.sh [FOLDER]                      results go to FOLDER, or $OUT,
#                                                      or build/gpu-check/
#
# The machine needs x86-64 Linux, pip, torch 2.11 or later, and g++. PYTHON names the interpreter
# that has torch. What it lacks is installed from build/wheels/ into a temporary folder. The wheels
# leave out `datasets`, `pyarrow`, `tensorboard` and `zstandard`, which no part needs. Where
# loomtrain is installed already, skip the download.
#
# Read summary.txt first. A part that fails does not stop the next. The script ends within
# TIME_LIMIT seconds, 560 by default, and names the parts for which no time was left.
#
# The benchmarks are those of benchmarks/offline.py, in bf16 with random weights. loomtrain compiles
# from an empty cache. On Qwen's shape, the quicker of eager and compiled Trainer counts; elsewhere
# Trainer is eager. On a CPU the models are small, and the figures show only that the script works.
# It has not been run on a GPU.
set -uo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
wheels=$root/build/wheels
limit=${TIME_LIMIT:-560}
if [ -n "${PYTHON:-}" ]; then
  python=$PYTHON
elif [ -x "$root/.venv/bin/python" ]; then
  python=$root/.venv/bin/python
else
  python=python3
fi

case ${1:-} in
  --download)
    exec "$python" "$root/scripts/wheels.py" download "$wheels" "${@:2}"
    ;;
  -*)
    sed -n '2,/^set /s/^# \?//p' "$0"  # the comment above
    exit 2
    ;;
esac

# The parts run in a temporary folder, so the results and the interpreter need absolute paths.
out=${1:-${OUT:-$root/build/gpu-check}}
mkdir -p "$out" || exit 2
out=$(cd "$out" && pwd) || exit 2
python=$(command -v "$python" | xargs -d '\n' realpath --no-symlinks) || exit 2
work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
cd "$work"

rm -f "$out"/{summary.txt,doctor.json,{install,doctor,tests,benchmark}.log}
export PYTHONPATH=$root/src:$work/site-packages${PYTHONPATH:+:$PYTHONPATH}
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 TMPDIR=$work
failed=0

say() {
  echo "$*" | tee -a "$out/summary.txt"
}

# part TITLE LOG LEAST MOST COMMAND...
# Runs the command for MOST seconds at most, and not at all if fewer than LEAST are left.
part() {
  local title=$1 log=$out/$2.log least=$3 most=$4
  shift 4
  local started=$SECONDS
  local left=$((limit - SECONDS))
  if ((left < least)); then
    say "$title: not run, with $left s left"
    return
  fi

  timeout --kill-after=10 $((most < left ? most : left)) "$@" >>"$log" 2>&1 &
  # timeout leads a process group of its own, which Ctrl-C does not reach.
  trap "kill $!; wait; exit 130" INT TERM
  wait $!
  local status=$?

  local outcome
  case $title:$status in
    *:0) outcome=passed ;;
    tests:5) outcome="none found" ;;
    *:124) outcome="FAILED, out of time" ;;
    *) outcome="FAILED with status $status" ;;
  esac
  say "$title: $outcome ($((SECONDS - started)) s)"
  if [[ $outcome == FAILED* ]]; then
    failed=1
    tail -n 20 "$log"
  fi
}

if [ -d "$wheels" ]; then
  part install install 1 $((limit / 4)) \
    "$python" "$root/scripts/wheels.py" install "$wheels" "$work/site-packages"
fi

part doctor doctor 1 $((limit / 4)) \
  bash -c 'exec "$0" -m loomtrain doctor --json >"$1"' "$python" "$out/doctor.json"

# Before the tests, since it needs the most time: Trainer takes minutes to compile the model.
part "benchmark qwen" benchmark 90 $((limit * 2 / 3)) \
  "$python" "$root/benchmarks/offline.py" --only qwen

# Only the files that have such tests: the others import packages that may not be here.
mapfile -t test_files < <(grep -rl --include='test_*.py' 'mark\.cuda' "$root/tests")
if ((${#test_files[@]} > 0)); then
  part tests tests 20 $((limit / 4)) \
    "$python" -m pytest -m cuda -q -rs -p no:cacheprovider --basetemp "$work/tests" \
    "${test_files[@]}"
  if [ -e "$out/tests.log" ]; then
    say "  $(tail -n 1 "$out/tests.log")"
  fi
else
  say "tests: none found"
fi

for workload in llama_1b classes masked llama lora; do
  part "benchmark $workload" benchmark 90 $((limit / 2)) \
    "$python" "$root/benchmarks/offline.py" --only $workload
done
if [ -e "$out/benchmark.log" ]; then
  # The lines of speeds, and the workloads' tables as one: a line that repeats is their head.
  say "$(awk '/^(\||MFU, |Tokens a second, )|: speed / && !seen[$0]++' "$out/benchmark.log")"
fi

echo "The results are in $out"
exit $failed
