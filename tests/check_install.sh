#!/usr/bin/env bash
# `make test-install`: installs the package as a user would, into a new environment outside the
# checkout, with no PyTorch and no CUDA, and runs the demo there.
#
# Usage: check_install.sh [wheel | sdist | git] [more requirements, such as numpy==1.26.4]
# The wheel is built from the sdist. "git" installs what has been committed. $PYTHON is the
# interpreter.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
form="${1:-wheel}"
unset PYTHONPATH BLOCKSPREAD_CUDA_LIBRARIES
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
install() { env/bin/pip install --quiet --disable-pip-version-check "$@"; }
case "$form" in
    wheel | sdist)
        install --target tools build
        PYTHONPATH=tools env/bin/python -m build --sdist --outdir dist "$root" >build.log 2>&1 ||
            { cat build.log; exit 1; }
        package=(dist/*.tar.gz)
        ;;
    git) package=("git+file://$root") ;;
    *) echo "expected wheel, sdist or git, not $form" >&2; exit 2 ;;
esac
if [ "$form" = wheel ]; then
    env/bin/pip wheel --quiet --no-deps --no-cache-dir --wheel-dir dist "${package[@]}"
    package=(dist/*.whl)
fi
install "${package[@]}" "${@:2}"
env/bin/python "$root/tests/installed.py"
