"""From a program's text to machine code. No other module imports Triton, and this needs no GPU."""

from __future__ import annotations

import hashlib
import linecache
import re
import threading
from functools import cache
from typing import Any, NamedTuple

from fewbits.arrays.buffers import ALIGNMENT
from fewbits.arrays.devices import Gpu
from fewbits.backends.gpu.language import Parameter, Program

_OLDEST = (3, 6)
_DESCRIPTOR_BYTES = 128
_lock = threading.Lock()


class TritonSource(NamedTuple):
    """A program's text and options: the key under which its machine code is cached."""

    name: str
    text: str
    parameters: tuple[Parameter, ...]
    gpu: Gpu
    warps: int
    stages: int
    scratch: int = 0  # bytes for each program

    @staticmethod
    def of(f: Program) -> TritonSource:
        scratch = _DESCRIPTOR_BYTES * f.descriptors
        return TritonSource(f.name, f.text(), f.parameters, f.gpu, f.warps, f.stages, scratch)


def _triton() -> Any:
    advice = (
        'Run pip install "triton>=3.6", or on ROCm install the build that goes with torch. '
        'Under use("cpu"), calls run without it, by way of the host.'
    )
    try:
        import triton
    except ImportError as error:
        raise ImportError(f"the GPU kernels need Triton, which is missing. {advice}") from error
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST:
        raise ImportError(
            f"the GPU kernels need a later Triton than {triton.__version__}. {advice}"
        )
    return triton


def function_of(source: TritonSource) -> Any:
    """The Python function, whose text Triton will ask `inspect` for."""
    file = f"<fewbits-{source.name}-{hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source.text), None, source.text.splitlines(True), file)
    names = {"tl": _triton().language, "__name__": __name__}
    exec(compile(source.text, file, "exec"), names)
    return names[source.name]


@cache
def compiled(source: TritonSource) -> Any:
    """Compile with as many pipeline stages as fit in shared memory. Triton caches it on disk."""
    triton, gpu, listed = _triton(), source.gpu, list(enumerate(source.parameters))
    architecture = int(gpu.name.removeprefix("sm_")) if gpu.runtime == "cuda" else gpu.name
    target = triton.backends.compiler.GPUTarget(gpu.runtime, architecture, gpu.warp)
    signature = {p.name: p.type for _, p in listed}
    hints = {(i,): [["tt.divisibility", ALIGNMENT]] for i, p in listed if p.divisible}
    options = {"num_warps": source.warps, "num_stages": source.stages, "enable_fp_fusion": False}
    with _lock:
        function = triton.JITFunction(function_of(source))
        tree = triton.compiler.ASTSource(function, signature, {}, hints)
        kernel = triton.compile(tree, target=target, options=options)
    if kernel.metadata.shared > gpu.shared_bytes and source.stages > 1:
        return compiled(source._replace(stages=source.stages - 1))
    return kernel
