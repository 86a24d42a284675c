#!/bin/sh
# Puts conda-forge's Windows Python into a folder, with the tests' packages. It changes nothing else.
# Afterwards FOLDER/emulated runs it under Wine. Usage: install.sh FOLDER UV
set -eu
command -v wine >/dev/null || { echo "This needs Debian's wine and wine64." >&2; exit 1; }
command -v micromamba >/dev/null || { echo "This needs micromamba." >&2; exit 1; }
mkdir -p "$1"
root=$(cd "$1" && pwd)
version=3.11  # later ones ask WMI about the machine, which Wine 8 cannot answer

CONDA_OVERRIDE_WIN=10 micromamba create --quiet --yes --prefix "$root/python" --platform win-64 \
    --override-channels --channel conda-forge "python=$version"
# Wine 8 cannot load what recent Rust compiles, for want of bcryptprimitives.dll. So four packages
# are held back, and transformers is left out. So is JAX, which crashes there.
"$2" pip install --quiet --target "$root/python/Lib/site-packages" --only-binary :all: \
    --python-version "$version" --python-platform x86_64-pc-windows-msvc \
    --requirements "$(dirname "$0")/../../pyproject.toml" \
    "huggingface_hub<1" hypothesis==6.100.0 safetensors==0.4.2 typer==0.20.0 \
    torch==2.13.0 greenlet pytest gfloat mpmath

cat >"$root/emulated" <<END
#!/bin/bash
set -o pipefail
export WINEPREFIX="$root/prefix" WINEDEBUG=-all WINEPATH="Z:$root/python/Library/bin"
# NumPy needs Microsoft's C runtime, which comes with Python. The other three would open dialogs.
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe="
export KMP_AFFINITY=disabled  # or torch's OpenMP asks for the NUMA nodes, which Wine 8 cannot list
wine "$root/python/python.exe" -u "\$@" 2>&1 | cat  # Python cannot start if its output is a file
END
chmod +x "$root/emulated"
WINEPREFIX="$root/prefix" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe=" \
    wine winecfg -v win10
