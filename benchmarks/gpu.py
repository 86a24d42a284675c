"""Measure the GPU kernels beside torch, and print a table. It needs only torch and Triton."""

import argparse
import re
import sys
import time
from functools import partial
from typing import NamedTuple

import torch
import triton
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import fewbits as fb
from benchmarks import tables, timing
from fewbits.cli.check import admitted
from fewbits.cli.terminal import duration

DEVICE = "cuda:0"
COLD_BYTES = 512 << 20  # several times any L2 cache


class Case(NamedTuple):
    """Our calls and each peer's. Several calls on different arrays keep the L2 cache cold."""

    ours: list
    peers: dict[str, list]
    target: float | None
    kernel: str
    error: float | None
    in_graph: bool = True


def normal(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=DEVICE).normal_()


def _error(result, exact):
    return ((result.float() - exact).norm() / exact.norm()).item()


def _beside_copy(ours, moved, error):
    source = normal(moved // 4)
    copy = partial(torch.empty_like(source).copy_, source)
    return Case([ours], {"a copy of as many bytes": [copy]}, 0.85, fb.explain(ours).kernel, error)


def cast(source, dtype, n):
    x = fb.cast(normal(n, n, dtype=torch.float32), source)
    out = fb.cast(x, dtype)
    error = _error(out[:64], x[:64].to(out.dtype).float())
    return _beside_copy(partial(fb.cast, x, dtype, out=out), x.nbytes + out.nbytes, error)


def quantize(scheme, n):
    x = normal(n, n)
    q = fb.quantize(x, scheme)
    error = _error(fb.dequantize(q[:128]), x[:128].float())
    return _beside_copy(partial(fb.quantize, x, scheme), x.nbytes + q.nbytes, error)


def graph(function, count, n):
    arrays = [normal(n, n) for _ in range(count)]
    result, corner = function(*arrays), [x[:16] for x in arrays]
    with fb.use("reference"):
        exact = function(*corner).float()
    moved = count * arrays[0].nbytes + result.nbytes
    return _beside_copy(partial(function, *arrays), moved, _error(function(*corner), exact))


def square(scheme, fused, n):
    a, b, bias = fb.quantize(normal(n, n), scheme), fb.quantize(normal(n, n), scheme), normal(n)
    ours = partial(fb.linear, a, b, *[bias] * fused, activation="gelu" if fused else None)
    finish = functional.gelu if fused else lambda z: z

    def peer():
        options = {"bias": bias if fused else None, "out_dtype": torch.bfloat16}
        return finish(
            torch._scaled_mm(a.data, b.data.T, a.scale, b.scale.T, use_fast_accum=False, **options)
        )

    exact = finish(fb.dequantize(a[:128]) @ fb.dequantize(b[:128]).T + fused * bias[:128])
    peers = {"torch._scaled_mm" + ", and gelu" * fused: [peer]}
    return Case(
        [ours],
        peers,
        1 if fused else 0.9,
        fb.explain(ours).kernel,
        _error(ours()[:128, :128], exact),
    )


def linear(rows, scheme, target, n, k):
    x, dense = normal(rows, k), [normal(n, k) for _ in range(-(-COLD_BYTES * 2 // (n * k)))]
    weights = [fb.pack(fb.quantize(w, scheme)) for w in dense]
    ours = [partial(fb.linear, x, weight) for weight in weights]
    peers = {"torch, bf16 weights": [partial(functional.linear, x, w) for w in dense]}
    if rows == 1:
        peers["torch mv, bf16 weights"] = [partial(torch.mv, w, x[0]) for w in dense]
    error = _error(ours[0]()[:64], x[:64].float() @ fb.dequantize(weights[0]).T)
    return Case(ours, peers, target, fb.explain(ours[0]).kernel, error)


def attention(heads, key_heads, queries, keys):
    q, k, v = normal(4, heads, queries, 128), *(normal(4, key_heads, keys, 128) for _ in range(2))
    ours = partial(fb.attention, q, k, v, causal=queries > 1)
    rows = q if queries > 1 else q.reshape(4, key_heads, -1, 128)

    def by(backend):
        with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
            return functional.scaled_dot_product_attention(rows, k, v, is_causal=queries > 1)

    fused = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
    peers = {f"torch, {backend.name.lower()}": [partial(by, backend)] for backend in fused}
    error = _error(ours(), by(fused[0]).reshape(q.shape).float())
    return Case([ours], peers, 0.7, fb.explain(ours).kernel, error)


def _forced(kernel, call):
    with fb.use(kernel):
        return call()


def candidates(kind, n):
    """The chosen kernel beside the others that accept the call, to show if their order is right."""
    if kind == "attention":
        ours = partial(fb.attention, *(normal(4, 16, n // 2, 128) for _ in range(3)), causal=True)
    else:
        sides = (normal(n, n) for _ in range(2))
        ours = partial(fb.linear, *(x if kind == "bf16" else fb.quantize(x, kind) for x in sides))
    chosen = fb.explain(ours).kernel
    others = [name for name in admitted(ours, True) if name != chosen and "fma" not in name]
    peers = {name: [partial(_forced, name, ours)] for name in others or [chosen]}
    return Case([ours], peers, None, chosen, None)


def layout(name, *shape):
    x = normal(*shape)
    error = _error(fb.from_layout(fb.to_layout(x, name)), x.float())
    return _beside_copy(partial(fb.to_layout, x, name), 2 * x.nbytes, error)._replace(target=None)


def adamw(n):
    arrays = [normal(n, n).abs_() for _ in range(4)]
    ours = partial(fb.adamw_step, *arrays, step=1)
    return _beside_copy(ours, 7 * arrays[0].nbytes, None)._replace(in_graph=False)


def sgd(n):
    arrays = [normal(n, n) for _ in range(3)]
    ours = partial(fb.sgd_step, *arrays, lr=1e-3, momentum=0.9)
    return _beside_copy(ours, 5 * arrays[0].nbytes, None)._replace(in_graph=False)


def cases(unit=1024):
    schemes = {
        "fp8": 1.6,
        "fp8-block": 1.6,
        "mxfp8": 1.6,
        "mxfp6": None,
        "mxfp4": 2.5,
        "nvfp4": 2.5,
    }
    side, wide = 16 * unit, 8 * unit
    for kind in ("bf16", "fp8", "mxfp4", "attention"):
        yield f"our other kernels: {kind}, {wide}", partial(candidates, kind, wide)
    pairs = [("float32", "e4m3fn"), ("bf16", "e4m3fn"), ("e4m3fn", "bf16"), ("float32", "bf16")]
    for source, dtype in pairs:
        yield f"{source} to {dtype}, {side}x{side}", partial(cast, source, dtype, side)
    for scheme in ("fp8-tensor", *schemes):
        yield f"quantize bf16 to {scheme}, {side}x{side}", partial(quantize, scheme, side)
    gated = fb.fuse(lambda x, y, z: fb.silu(x) * y + z)
    for function in (fb.add, fb.exp, fb.sum, fb.softmax, fb.rms_norm):
        count = 2 if function is fb.add else 1
        yield f"{function.__name__}, {side}x{side}", partial(graph, function, count, side)
    yield f"fused silu(x) * y + z, {side}x{side}", partial(graph, gated, 3, side)
    yield f"to FRACTAL_NZ, {side}x{side}", partial(layout, "FRACTAL_NZ", side, side)
    yield f"to NC1HWC0, {unit // 2}x128x64x64", partial(layout, "NC1HWC0", unit // 2, 128, 64, 64)
    yield f"AdamW step, bf16 {side}x{side}", partial(adamw, side)
    yield f"SGD step, bf16 {side}x{side}", partial(sgd, side)
    for scheme in ("fp8-tensor", "fp8"):
        yield f"{wide}^3 {scheme}", partial(square, scheme, False, wide)
        yield f"{wide}^3 {scheme}, bias and gelu", partial(square, scheme, True, wide)
    for n, k in ((28 * unit, wide), (4 * unit, 4 * unit)):
        for scheme, target in schemes.items():
            yield f"1 row x {scheme} {n}x{k}", partial(linear, 1, scheme, target, n, k)
    yield f"attention, causal 64x{4 * unit}x128", partial(attention, 16, 16, 4 * unit, 4 * unit)
    yield f"attention, decoding 32x{32 * unit}x128", partial(attention, 32, 8, 1, 32 * unit)
    for rows in (4, 16, 128, 4 * unit):
        for scheme in ("fp8", "nvfp4"):
            yield (
                f"{rows} rows x {scheme} {wide}x{wide}",
                partial(linear, rows, scheme, None, wide, wide),
            )


def _stopwatch(calls, in_graph):
    """A function that measures the seconds per call. A CUDA graph leaves out Python's overhead."""
    calls, graph = calls * -(-16 // len(calls)), torch.cuda.CUDAGraph()

    def replay():
        for call in calls:
            call()

    replay()
    if in_graph:
        with torch.cuda.graph(graph):
            replay()
        replay = graph.replay

    def measure():
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        replay()
        start.record()
        replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3 / len(calls)

    return measure


def row(name, case, rounds):
    watches = {
        key: _stopwatch(calls, case.in_graph)
        for key, calls in {"ours": case.ours, **case.peers}.items()
    }
    turns = [[measure() for measure in watches.values()] for _ in range(rounds)]
    times = dict(zip(watches, zip(*turns, strict=True), strict=True))
    record = timing.summarize(times, [(case.target, case.peers)])
    error = "" if case.error is None else f"{case.error:.1g}"
    return tables.line([name, case.kernel, *tables.comparison(record, record["peers"][0]), error])


def host_time():
    x, dense, seconds = normal(1, 256), normal(256, 256), []
    for call in (
        partial(fb.linear, x, fb.pack(fb.quantize(dense, "fp8"))),
        partial(functional.linear, x, dense),
    ):
        call()
        start = time.perf_counter()
        for _ in range(500):
            call()
        seconds.append((time.perf_counter() - start) / 500)
    return "Outside a graph, a call takes the host {}, and torch's {}.".format(
        *map(duration, seconds)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="measure only matching rows")
    pattern = parser.parse_args().pattern
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")
    print(
        f"{torch.cuda.get_device_name(DEVICE)}; torch {torch.__version__}, "
        f"Triton {triton.__version__}.\n"
    )
    print("| Work | Kernel | fewbits | Fastest peer | Ratio | Target | Error |")
    print("|---|---|--:|---|--:|--:|--:|")
    for name, make in cases():
        if re.search(pattern, name):
            try:
                print(row(name, make(), rounds=9), flush=True)
            except RuntimeError as error:  # such as _scaled_mm below 8.9, or too little memory
                print(
                    f"| {name} | not measured: {str(error).splitlines()[0]} | | | | | |", flush=True
                )
    print(f"\n{host_time()}")


if __name__ == "__main__":
    main()
