#!/bin/sh
# Installs the last commit as a user would, and runs it. Usage: install.sh PYTHON...
# Each Python gets a wheel with the newest dependencies. The first also gets the oldest that are
# declared, with and without torch (3 GB), and the git URL beside Numba.
set -eu
repository=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
unset PYTHONPATH

try() { # PYTHON, and what to install
    rm -rf venv cache
    "$1" -m venv venv
    shift
    venv/bin/pip install --quiet --disable-pip-version-check "$@"
    venv/bin/pip check
    export FEWBITS_CACHE_DIR="$folder/cache"
    venv/bin/fewbits compare --batch 1 --json >report.json
    venv/bin/fewbits check --device cpu --json >check.json
    test -f venv/lib/python*/site-packages/fewbits/py.typed
    echo "ok: $(venv/bin/python -V)," $(venv/bin/pip freeze | grep -iE '^(numpy|llvmlite|ml.dtypes|numba|torch|matplotlib)')
}

"$1" -m pip wheel --quiet --no-deps --wheel-dir . "git+file://$repository"
oldest() { # PYTHON, and extras; or with none, the core
    "$1" -c 'import sys, tomllib
project = tomllib.load(open(sys.argv[1], "rb"))["project"]
extras = [each for name in sys.argv[3:] for each in project["optional-dependencies"][name]]
print(*(each.split(",")[0].replace(">=", "==") for each in extras or project["dependencies"]))
' "$repository/pyproject.toml" "$@"
}
try "$1" ./fewbits-*.whl $(oldest "$1")
try "$1" ./fewbits-*.whl $(oldest "$1" torch plot)
venv/bin/fewbits compare --batch 1 --plot chart.png >report.txt
venv/bin/python -c 'import fewbits.torch as fbt, torch, transformers as t
model = t.GPT2LMHeadModel(t.GPT2Config(n_layer=1, n_embd=48, vocab_size=99)).eval()
wanted = model(ids := torch.arange(9)[None]).logits
fbt.quantize_(model, "fp8")
assert (model(ids).logits - wanted).norm() < 0.1 * wanted.norm()'
try "$1" "git+file://$repository" numba
venv/bin/python -c 'import fewbits as fb, numba, numpy as np
double = numba.njit(lambda x: 2 * x)
assert double(fb.cast(double(np.ones(3)), "float32")).sum() == 12'
for python in "$@"; do try "$python" ./fewbits-*.whl; done
