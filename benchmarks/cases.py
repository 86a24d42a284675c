"""What a benchmark case is, and the cases for casts, matrix products and quantization."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

import fewbits as fb
from benchmarks import limits, peers


@dataclass
class Case:
    """One call to time, and what to compare it with."""

    ours: Callable
    error: float  # of our result: mismatches for a cast, relative RMS for a product
    peers: list[tuple[float | None, dict[str, Callable]]]  # (target ratio, peers by name) per row
    amount: int = 0  # the bytes that the call moves, or the operations that it performs
    limits: list = field(default_factory=list)  # loops from limits.py, each with its own amount
    unit: str = "GB/s"


@cache
def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def relative_error(result, x, weight):
    exact = x[:64].astype(float) @ weight[:512].astype(float).T
    return np.linalg.norm(result[:64, :512].astype(float) - exact) / np.linalg.norm(exact)


def cast(source, dtype, target):
    x = fb.cast(normal(64 << 20), source)
    out = fb.cast(x, dtype)
    wrong = np.count_nonzero(out[: 1 << 20] != x[: 1 << 20].astype(out.dtype))
    ours, moved = partial(fb.cast, x, dtype, out=out), x.nbytes + out.nbytes
    return Case(ours, wrong, [(target, peers.cast(x, out))], moved, limits.bandwidth(copy=True))


def quantize(source, scheme):
    x = fb.cast(normal(16384, 4096), source)
    ours = partial(fb.quantize, x, scheme)
    q = ours()
    error = np.linalg.norm(fb.dequantize(q[:64]) - x[:64]) / np.linalg.norm(x[:64].astype(float))
    moved = x.nbytes + q.nbytes
    groups = [] if scheme.startswith("fp8") else [(5, peers.torchao(x, scheme))]
    return Case(ours, error, groups, moved, limits.bandwidth(copy=True))


def linear(m, n, k, target=None, scheme="fp8", packed=True, numkong=None):
    x, dense = fb.cast(normal(m, k, seed=1), "bf16"), fb.cast(normal(n, k), "bf16")
    q = fb.quantize(dense, scheme)
    ours = partial(fb.linear, x, fb.pack(q) if packed else q)
    # A large product is held to the fastest GEMM, which may not be the bf16 one.
    rivals = peers.product(x, dense, "bfloat16") if m == 2048 else peers.bf16_weights(x, dense)
    groups = [(target, rivals)]
    if numkong:
        groups.append((numkong, peers.numkong_fp8(x, q.data)))
    case = Case(ours, relative_error(ours(), x, fb.dequantize(q)), groups)
    if m > 4:
        case.amount, case.limits, case.unit = 2 * m * n * k, limits.arithmetic(True), "GFLOP/s"
    elif q.nbytes > 64 << 20:
        case.amount, case.limits = q.nbytes, limits.bandwidth(copy=False)
    return case


def square(dtype, target, n=2048):
    x, weight = (fb.cast(normal(n, n, seed=seed), dtype) for seed in (0, 1))
    ours = partial(fb.linear, x, weight)
    result = ours()
    rivals = [(target, peers.product(x, weight, result.dtype.name))]
    peak = limits.arithmetic(bf16=dtype != "fp16")
    return Case(ours, relative_error(result, x, weight), rivals, 2 * n**3, peak, "GFLOP/s")


_ONE_ROW_TARGETS = {"fp8-block": 2, "mxfp8": None, "mxfp6": None, "mxfp4": 3.5, "nvfp4": 3}
CASES = {
    "float32 to e4m3fn, 64M": partial(cast, "float32", "e4m3fn", 1.8),
    "e4m3fn to float32, 64M": partial(cast, "e4m3fn", "float32", 2),
    "float32 to e2m1, 64M": partial(cast, "float32", "e2m1", 2),
    "float32 to bf16, 64M": partial(cast, "float32", "bf16", 0.95),
    "1 row x packed fp8 65536x4096": partial(linear, 1, 65536, 4096, 2, numkong=1),
    "1 row x packed fp8 576x576": partial(linear, 1, 576, 576, 1),
    **{
        f"1 row x packed {scheme} 65536x4096": partial(linear, 1, 65536, 4096, target, scheme)
        for scheme, target in _ONE_ROW_TARGETS.items()
    },
    **{
        f"1 row x unpacked {scheme} 65536x4096": partial(
            linear, 1, 65536, 4096, None, scheme, False
        )
        for scheme in ("fp8", "mxfp8", "mxfp6", "mxfp4")
    },
    **{f"{m} rows x packed fp8 32768x4096": partial(linear, m, 32768, 4096) for m in (2, 4, 8, 32)},
    "8 rows x unpacked fp8 32768x4096": partial(linear, 8, 32768, 4096, packed=False),
    "8 rows x packed mxfp4 32768x4096": partial(linear, 8, 32768, 4096, scheme="mxfp4"),
    **{
        f"2048^3 bf16 x packed {scheme}": partial(linear, 2048, 2048, 2048, 0.85, scheme)
        for scheme in ("fp8", *_ONE_ROW_TARGETS)
    },
    "2048^3 bf16 x unpacked nvfp4": partial(linear, 2048, 2048, 2048, 0.85, "nvfp4", False),
    "2048^3 bf16": partial(square, "bf16", 0.95),
    "2048^3 fp8 x fp8": partial(square, "e4m3fn", 1.5),
    "2048^3 fp16": partial(square, "fp16", 1.15),
    **{
        f"quantize {source} to {scheme}, 64M": partial(quantize, source, scheme)
        for source in ("bf16", "float32")
        for scheme in ("fp8", "fp8-block", "mxfp8", "mxfp4", "nvfp4")
    },
}
