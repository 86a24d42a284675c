"""The speed of attention beside torch's, and the memory that it needs."""

import subprocess
import sys
from functools import cache, partial

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fewbits as fb
from benchmarks import limits
from benchmarks.cases import Case, normal


@cache
def tensor(*shape, seed):
    return fb.to_torch(fb.cast(normal(*shape, seed=seed), "bf16"))


def _error(result, exact):
    return ((result.double() - exact).norm() / exact.norm()).item()


def _upcasting(*tensors, **options):
    return sdpa(*(x.float() for x in tensors), **options).bfloat16()


def causal(backward):
    inputs = [tensor(1, 16, 2048, 64, seed=i).detach().requires_grad_(backward) for i in range(3)]
    upstream = tensor(1, 16, 2048, 64, seed=3)

    def run(function, **options):
        result = function(*inputs, **options)
        return torch.autograd.grad(result, inputs, upstream)[0] if backward else result

    ours = partial(run, fb.attention, causal=True)
    exact = run(lambda *x: sdpa(*(each.double() for each in x), is_causal=True)).double()
    peers = {
        "torch": partial(run, sdpa, is_causal=True),
        "torch by upcasting to float32": partial(run, _upcasting, is_causal=True),
    }
    work = 2 * 16 * 2048**2 * 64 * (3.5 if backward else 1)
    return Case(
        ours,
        _error(ours(), exact),
        [(1.5 if backward else 2, peers)],
        work,
        limits.arithmetic(False),
        "GFLOP/s",
    )


def decode(kind):
    """One new token's attention to a long KV cache, which is stored as `kind`."""
    q, (k, v) = tensor(1, 32, 1, 128, seed=0), (tensor(1, 8, 32768, 128, seed=i) for i in (1, 2))
    rows, ours = q.reshape(1, 8, 4, 128), partial(fb.attention, q, k, v)
    peers = {
        "torch, heads as rows": partial(sdpa, rows, k, v),
        "torch": partial(sdpa, q, k, v, enable_gqa=True),
    }
    groups = [(2, peers)]
    if kind != "bf16":
        k, v = (fb.quantize(x, kind) if kind != "e4m3fn" else fb.cast(x, kind) for x in (k, v))
        ours, groups = partial(fb.attention, q, k, v), [(1.5, {"fewbits in bf16": ours})]
    wide = ((fb.dequantize(x) if isinstance(x, fb.Quantized) else x).double() for x in (k, v))
    error = _error(ours().reshape(rows.shape), sdpa(rows.double(), *wide))
    return Case(ours, error, groups, k.nbytes + v.nbytes, limits.bandwidth(copy=False))


_MEMORY = """
import sys, torch, fewbits as fb
from fewbits.cli.machine import memory
peak = lambda: memory("VmHWM")
def work(length):
    q, k, v = (torch.ones(1, length, 64, dtype=torch.bfloat16).requires_grad_() for _ in range(3))
    before = peak()
    result = fb.attention(q, k, v, causal=True)
    forward = peak()
    result.backward(q.detach())
    return forward - before, peak() - before
work(100)
print(*work(int(sys.argv[1])))
"""


def measure_memory():
    """How far a forward pass, and then a backward pass, raise a new process's peak memory."""
    for length in (8192, 32768):
        output = subprocess.check_output([sys.executable, "-c", _MEMORY, str(length)])
        forward, peak = map(int, output.split())
        yield {"name": f"{length} keys and queries", "forward_bytes": forward, "peak_bytes": peak}


CASES = {
    "attention, causal bf16 16x2048x64": partial(causal, False),
    "attention, the same and backward": partial(causal, True),
    **{
        f"attention, decoding 32 on 8x32768x128 {kind}": partial(decode, kind)
        for kind in ("bf16", "e4m3fn", "fp8", "q8_0")
    },
}
