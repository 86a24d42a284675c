"""A search for performance cliffs: awkward shapes beside torch, and tenfold larger inputs."""

import statistics
import sys
import time
from functools import cache, partial
from pathlib import Path

import torch
from torch.nn import functional

import fewbits as fb
from fewbits.cli.machine import memory

_TARGET = 0.7  # of torch's speed, at every shape
_ROWS = (1, 2, 3, 5, 8, 9, 13, 16, 31, 33, 64, 127, 256, 1021, 4096)
_SHAPES = [
    *((n, n, n) for n in (127, 128, 257, 512, 1021, 1024)),
    *((4096, n, 1024) for n in (1, 3, 17, 33, 65)),
    *((2048, 2048, k) for k in (1, 3, 17, 64)),
    *((m, n, 65536) for m, n in ((1, 1), (4, 4), (16, 16), (64, 64))),
    (100_000, 16, 16),
    (16, 100_000, 16),
    (1, 100_000, 16),
]
_BATCHES = [
    (4096, 4, 4, 4),
    (4096, 16, 16, 16),
    (512, 64, 64, 64),
    (512, 1, 128, 128),
    (256, 128, 1, 128),
]
_MATRICES = [(2048, 2048), (1 << 20, 3), (3, 1 << 20), (1 << 17, 17), (1 << 16, 64), (1021, 4099)]
_ATTENTION = [
    (32, 1, 128),
    (32, 1, 4096),
    (8, 16, 4096),
    (8, 17, 4096),
    (8, 33, 1024),
    (256, 17, 17),
    (64, 65, 65),
    (8, 1021, 1021),
]


@cache
def _pool():
    return torch.randn(1 << 25).bfloat16()


def _normal(*shape):
    return _pool()[: torch.Size(shape).numel()].reshape(shape).clone()


def _rows(scheme, packed):
    dense = _normal(4096, 2048)
    weight = fb.quantize(dense, scheme) if scheme else dense
    weight = fb.pack(weight) if packed else weight
    for m in _ROWS:
        x = _normal(m, 2048)
        yield f"{m} rows", partial(fb.linear, x, weight), partial(functional.linear, x, dense)


def _products(flip_a, flip_b):
    for *batch, m, n, k in (*_SHAPES, *_BATCHES):
        a = _normal(*batch, k, m).mT if flip_a else _normal(*batch, m, k)
        b = _normal(*batch, n, k).mT if flip_b else _normal(*batch, k, n)
        yield (
            "x".join(map(str, (*batch, m, n, k))),
            partial(fb.matmul, a, b),
            partial(torch.matmul, a, b),
        )


def _on_matrices(ours, theirs):
    for shape in _MATRICES:
        for x, note in ((_normal(*shape), ""), (_normal(*shape[::-1]).T, " transposed")):
            yield "{}x{}".format(*shape) + note, partial(ours, x), partial(theirs, x)


def _attention():
    for heads, queries, keys in _ATTENTION:
        arrays = [_normal(1, heads, n, 64) for n in (queries, keys, keys)]
        yield (
            f"{heads}x{queries}x{keys}",
            partial(fb.attention, *arrays),
            partial(functional.scaled_dot_product_attention, *arrays),
        )


def _as(dtype):
    return lambda x: x.to(dtype, memory_format=torch.contiguous_format)


FAMILIES = {
    **{
        f"rows x {'packed ' * packed}{scheme or 'bf16'} 4096x2048": partial(_rows, scheme, packed)
        for scheme in (None, "fp8", "nvfp4")
        for packed in (True, False)
    },
    **{
        f"a{'.T' * i} @ b{'.T' * j}, MxNxK": partial(_products, i, j)
        for i in (0, 1)
        for j in (0, 1)
    },
    "cast to float32": partial(_on_matrices, partial(fb.cast, dtype="float32"), _as(torch.float32)),
    "add a row": partial(_on_matrices, lambda x: fb.add(x, x[0]), lambda x: x + x[0]),
    "exp": partial(_on_matrices, fb.exp, torch.exp),
    **{
        f"{name} along axis {axis}": partial(
            _on_matrices,
            partial(getattr(fb, name), axis=axis),
            partial(getattr(torch, name), dim=axis),
        )
        for name in ("sum", "softmax")
        for axis in (0, 1)
    },
    "attention, heads x queries x keys": _attention,
}


def _best_times(*functions):
    """Each function's fastest call, over four alternating bursts of 10 ms or at least one call."""
    best = [float("inf")] * len(functions)
    for _ in range(4):
        for i, function in enumerate(functions):
            stop = (start := time.perf_counter()) + 0.01
            while start < stop:
                function()
                best[i], start = min(best[i], (now := time.perf_counter()) - start), now
    return best


def _measure_family(family):
    """A summary of the family's ratios to torch. Its "seconds" is our geometric mean time."""
    times, ratios = [], []
    for shape, *functions in FAMILIES[family]():
        ours, theirs = _best_times(*functions)
        print(f"{family}, {shape}: {ours * 1e3:.3f} ms, {theirs / ours:.2f}x", file=sys.stderr)
        times.append(ours)
        ratios.append((theirs / ours, shape))
    worst_ratio, worst_shape = min(ratios)
    return {
        "name": family,
        "shapes": len(ratios),
        "seconds": statistics.geometric_mean(times),
        "median_ratio": statistics.median_high(ratio for ratio, _ in ratios),
        "worst_ratio": worst_ratio,
        "worst_shape": worst_shape,
        "missed": sum(ratio < _TARGET for ratio, _ in ratios),
    }


def measure():
    return map(_measure_family, FAMILIES)


def measure_growth():
    """How time and memory grow when an input that already exceeds the caches grows tenfold."""
    works = {
        "cast to e4m3fn": lambda n: partial(
            fb.cast, torch.ones(n * 64 << 20, dtype=torch.bfloat16), "e4m3fn"
        ),
        "softmax": lambda n: partial(fb.softmax, torch.ones(n * 16384, 4096, dtype=torch.bfloat16)),
        "one row x packed fp8": lambda n: partial(
            fb.linear,
            _normal(1, 4096),
            fb.pack(fb.quantize(_normal(1, 4096).expand(n * 65536, 4096), "fp8")),
        ),
        "2048^3 bf16, in rows": lambda n: partial(
            fb.linear, _normal(2048, 2048).repeat(n, 1), _normal(2048, 2048)
        ),
        "causal attention, in heads": lambda n: partial(
            fb.attention, *[_normal(16, 2048, 64).repeat(n, 1, 1)] * 3, causal=True
        ),
        "step of AdamW": lambda n: partial(
            fb.adamw_step, *torch.ones(4, n * 64 << 20, dtype=torch.bfloat16), step=1
        ),
    }
    for name, make in works.items():
        small, large = _best_times(make(1), call := make(10))
        yield {"name": name, "time_factor": large / small, "extra_bytes": _extra_memory(call)}
        del call


def _extra_memory(call):
    """The peak memory of a call in bytes, not counting its result."""
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, result = memory("VmHWM"), call()
    return max(0, memory("VmHWM") - before - getattr(result, "nbytes", 0))
