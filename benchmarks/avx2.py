"""The AVX2 kernels, with every library held to AVX2. That takes a process of its own."""

import os
import subprocess
import sys
from functools import partial

import numpy as np

import fewbits as fb
from benchmarks import attention, cases, graphs, layouts, limits, optimizers
from benchmarks.race import heading, rows

_SETTINGS = {
    "FEWBITS_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
_UNHELD = ("NumKong",)


def _held(make, target):
    """The case's first group of peers, with this tier's target."""
    case = make()
    group = {name: run for name, run in case.peers[0][1].items() if not name.startswith(_UNHELD)}
    case.peers = [(target, group)]
    return case


def _beside_openblas(dtype):
    x, weight = (fb.cast(cases.normal(2048, 2048, seed=seed), dtype) for seed in (0, 1))
    case, (a, b) = cases.square(dtype, None), (each.astype(np.float32) for each in (x, weight))
    case.peers, case.limits = (
        [(0.85, {"OpenBLAS, in float32": lambda: a @ b.T})],
        limits.arithmetic(False),
    )
    return case


_ALL = cases.CASES | graphs.CASES | attention.CASES | optimizers.CASES | layouts.CASES
_TARGETS = {
    "float32 to e4m3fn, 64M": 2,
    "e4m3fn to float32, 64M": 2,
    "1 row x packed fp8 65536x4096": 1.5,
    "1 row x packed mxfp4 65536x4096": 2,
    "1 row x packed nvfp4 65536x4096": 2,
    **dict.fromkeys(
        (
            "quantize bf16 to fp8, 64M",
            "quantize bf16 to nvfp4, 64M",
            "add, bf16",
            "sum, bf16",
            "exp, bf16",
            "softmax, bf16",
            "attention, causal bf16 16x2048x64",
            "attention, decoding 32 on 8x32768x128 bf16",
            "step of AdamW, 64M bf16",
            "layout, to NC1HWC0, 16M fp16",
        )
    ),
}
CASES = {
    **{f"2048^3 {dtype}": partial(_beside_openblas, dtype) for dtype in ("e4m3fn", "fp16", "bf16")},
    **{name: partial(_held, _ALL[name], target) for name, target in _TARGETS.items()},
}


def table(rounds):
    command = [sys.executable, "-m", "benchmarks.avx2", str(rounds)]
    return subprocess.run(
        command, env=os.environ | _SETTINGS, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.strip()


if __name__ == "__main__":
    print(*heading("Held to AVX2"), sep="\n")
    for name, make in CASES.items():
        if name.startswith(tuple(sys.argv[2:]) or ""):
            print(*rows(name, make(), int(sys.argv[1])), sep="\n", flush=True)
