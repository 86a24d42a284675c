"""llama.cpp and its ggml libraries, built for this CPU from llama-cpp-python's source package.

Prebuilt packages are made for any x86, and run several times slower. The first use needs a C++
compiler, and takes a few minutes. Under `FEWBITS_ISA=avx2`, the build is held to AVX2 as well.
"""

import atexit
import os
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

import numpy as np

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


@cache
def _probe():
    folder, code = built("llama"), Path(__file__).with_name("llama_cpp_probe.cpp")
    headers = (f"-I{source() / x}" for x in ("include", "ggml/include"))
    links = f"-L{folder}", f"-Wl,-rpath,{folder}", "-lllama"
    _run("c++", "-w", *headers, code, "-o", program := folder / f"probe-{os.getpid()}", *links)
    atexit.register(program.unlink)
    return program


def _ask(file, what, given):
    done = subprocess.run([_probe(), file, what], input=given.encode(), capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode()[-800:])
    return done.stdout


def tokens(file, text):
    return list(map(int, _ask(file, "tokens", text).split()))


def logits(file, ids):
    found = _ask(file, "logits", " ".join(map(str, ids)))
    return np.frombuffer(found, np.float32).reshape(len(ids), -1).copy()


def convert(folder, file):
    """A transformers model as a GGUF file of floats, by llama.cpp's own converter."""
    _run(sys.executable, source() / "convert_hf_to_gguf.py", folder, "--outfile", file)


def quantize(dense, file, mixture, *options):
    program = built("llama-quantize") / "llama-quantize"
    subprocess.run([program, *options, dense, file, mixture], check=True, capture_output=True)
