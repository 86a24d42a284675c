"""Kernels and their peers with every library restricted to AVX2.

The libraries read that setting when they load, so the measuring happens in a child process.
With the variables of `SETTINGS` set, `python -m benchmarks.avx2 ROUNDS [PREFIX ...]` prints only
the rows whose names start with a prefix.
"""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np

import fewbits as fb
from benchmarks import cases, integers, kernels, limits, tables, timing

SETTINGS = {
    "FEWBITS_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
_UNRESTRICTED = ("NumKong",)  # peers that these settings do not reach


def _restricted(make, target):
    """A case of the main table, with only its first group of peers and with AVX2's target."""
    case = make()
    case.peers = [
        (target, {name: run for name, run in peers.items() if not name.startswith(_UNRESTRICTED)})
        for _, peers in case.peers[:1]
    ]
    return case


def _beside_openblas(dtype):
    x, weight = (fb.cast(cases.normal(2048, 2048, seed=seed), dtype) for seed in (0, 1))
    case, (a, b) = cases.square(dtype, None), (each.astype(np.float32) for each in (x, weight))
    case.peers, case.limits = (
        [(0.85, {"OpenBLAS, in float32": lambda: a @ b.T})],
        limits.arithmetic(False),
    )
    return case


_TARGETS = {
    "float32 to e4m3fn, 64M": 2,
    "e4m3fn to float32, 64M": 2,
    "1 row x packed fp8 65536x4096": 1.5,
    "1 row x packed mxfp4 65536x4096": 2,
    "1 row x packed nvfp4 65536x4096": 2,
    "add, bf16": 1,
    "sum, bf16": 1,
    "attention, causal bf16 16x2048x64": 1.4,
    "attention, decoding 32 on 8x32768x128 bf16": 2,
    "step of AdamW, 64M bf16": 1,
    **dict.fromkeys(
        (
            "quantize bf16 to fp8, 64M",
            "quantize bf16 to nvfp4, 64M",
            "exp, bf16",
            "softmax, bf16",
            "layout, to NC1HWC0, 16M fp16",
        )
    ),
}
CASES = {
    **{f"2048^3 {dtype}": partial(_beside_openblas, dtype) for dtype in ("e4m3fn", "fp16", "bf16")},
    **{
        name: partial(_restricted, kernels.CASES[name], target) for name, target in _TARGETS.items()
    },
    **integers.CASES,
}


def measure_here(rounds, prefixes=""):
    """The records, measured in this process under whatever settings it was started with."""
    chosen = (name for name in CASES if name.startswith(prefixes))
    return [timing.measure(name, CASES[name](), rounds) for name in chosen]


_CHILD = """
import json, sys
from benchmarks import avx2
print(json.dumps(avx2.measure_here(int(sys.argv[1]))))
"""


def measure(rounds):
    command = [sys.executable, "-c", _CHILD, str(rounds)]
    return json.loads(subprocess.check_output(command, env=os.environ | SETTINGS))


if __name__ == "__main__":
    found = measure_here(int(sys.argv[1]), tuple(sys.argv[2:]) or "")
    print(tables.markdown(*tables.TABLES["held to AVX2"](found)))
