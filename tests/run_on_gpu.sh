#!/usr/bin/env bash
# `make test-gpu`: the tests on real cards, and then the kernels under compute-sanitizer.
#
# It uses no network. It runs in $VENV if that exists, else in $PYTHON. Packages that this
# interpreter lacks may be brought as wheels: WHEELS=folder installs them under build/. The
# exchanges with CuPy and JAX are skipped where those are missing.
set -euo pipefail
cd "$(dirname "$0")/.."

python="${VENV:-.venv}/bin/python"
[ -x "$python" ] || python="${PYTHON:-python3}"
export PYTHONPATH="$PWD/python:$PWD/build/wheels" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
if [ -n "${WHEELS:-}" ]; then
    "$python" -m pip install --quiet --no-index --no-deps --upgrade --target build/wheels "$WHEELS"/*.whl
fi
"$python" - <<'PYTHON'
import importlib.util, sys

needed = "numpy scipy_openblas32 safetensors cuda pytest hypothesis torch transformers".split()
if missing := [name for name in needed if not importlib.util.find_spec(name)]:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Run `make test` once where there is "
             "a network, or bring their wheels and pass WHEELS=folder.")
PYTHON

make -s -j"$(nproc)" PY="$python" python/blockspread/_core.so
status=0
"$python" -m blockspread devices --check || status=1
workers=()
if "$python" -c "import xdist" 2>/dev/null; then workers=(-n auto --maxprocesses 10); fi
"$python" -m pytest --gpu "${workers[@]}" -m "not hub" --ignore tests/backends/cuda/test_compilation.py "$@" || status=1

if ! command -v compute-sanitizer >/dev/null; then
    echo "compute-sanitizer is not on PATH, so the kernels were not checked with it."
    exit "$status"
fi
# The tools run side by side, since each keeps one core busy.
tools=(memcheck racecheck synccheck)
checks=()
for tool in "${tools[@]}"; do
    compute-sanitizer --tool "$tool" --kernel-name kns=bs_ --report-api-errors no --error-exitcode 1 \
        "$python" -m pytest --gpu -q -k cuda -p no:cacheprovider tests/backends/test_*.py \
        >"build/$tool.log" 2>&1 &
    checks+=($!)
done
for index in "${!tools[@]}"; do
    wait "${checks[index]}" || status=1
    echo "build/${tools[index]}.log ends:"
    tail -n 2 "build/${tools[index]}.log"
done
exit "$status"
