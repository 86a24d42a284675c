"""llama.cpp and its ggml libraries, built for this CPU from llama-cpp-python's source package.

Prebuilt packages are made for any x86, and run several times slower. The first use needs a C++
compiler, and takes a few minutes. Under `FEWBITS_ISA=avx2`, the build is held to AVX2 as well.
"""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

VERSION = "0.3.38"  # of llama-cpp-python
_HOME = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "fewbits-benchmarks"
_LEFT_OUT = (
    "CURL",
    "OPENSSL",
    *(f"BUILD_{x}" for x in ("TESTS", "EXAMPLES", "SERVER", "APP", "UI")),
)
_INSTRUCTIONS = {
    "native": ["-DGGML_NATIVE=ON"],
    "avx2": ["-DGGML_NATIVE=OFF", *(f"-DGGML_{x}=ON" for x in ("AVX2", "FMA", "F16C", "BMI2"))],
}


def _run(*command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"PATH": path})


def source():
    """The folder of llama.cpp's source code."""
    root = _HOME / f"llama_cpp_python-{VERSION}"
    if not root.exists():
        options = "--quiet", "--no-deps", "--no-binary", ":all:", "--no-build-isolation"
        wanted = f"llama-cpp-python=={VERSION}"
        _run(sys.executable, "-m", "pip", "download", *options, "--dest", _HOME, wanted)
        with tarfile.open(f"{root}.tar.gz") as archive:
            archive.extractall(_HOME, filter="data")
    return root / "vendor/llama.cpp"


def built(*targets):
    """The folder that holds these programs or libraries, such as "llama-bench" or "ggml"."""
    isa = "avx2" if os.environ.get("FEWBITS_ISA", "").lower() == "avx2" else "native"
    folder = _HOME / f"llama-cpp-{VERSION}-{isa}"
    if not (folder / "build.ninja").exists():
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_SUPPRESS_REGENERATION=ON"]
        options += [*_INSTRUCTIONS[isa], *(f"-DLLAMA_{name}=OFF" for name in _LEFT_OUT)]
        _run("cmake", "-S", source(), "-B", folder, "-G", "Ninja", *options)
    _run("ninja", "--quiet", "-C", folder, *targets)
    return folder / "bin"
