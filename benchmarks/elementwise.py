"""Elementwise functions, reductions and fusion, on 64M values."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

import fewbits as fb
from benchmarks import limits
from benchmarks.cases import Case, normal
from benchmarks.peers import jitted

SHAPE = (16384, 4096)


@cache
def values(dtype="bf16", seed=0):
    return fb.cast(normal(*SHAPE, seed=seed), dtype)


def _error(ours):
    """The share of results that differ from the reference backend's, on the first 64 rows."""
    options = {name: value for name, value in ours.keywords.items() if name != "out"}
    corner = partial(ours.func, *(x[:64] if x.ndim == 2 else x for x in ours.args), **options)
    with fb.use("reference"):
        exact = corner()
    return np.mean(corner() != exact)


def _case(ours, peers, target, moved, copy=True):
    return Case(ours, _error(ours), [(target, peers)], moved, limits.bandwidth(copy=copy))


def _donating(function, out, *arrays):
    """A JAX call that reuses the buffer of its previous result, since JAX has no `out=`."""
    compiled = jax.jit(lambda old, *xs: function(*xs), donate_argnums=0, keep_unused=True)
    state, arguments = [jnp.array(out)], [jnp.asarray(x) for x in arrays]

    def run():
        state[0] = compiled(state[0], *arguments).block_until_ready()

    return run


def _into(name, arrays, target):
    out = np.empty_like(arrays[0])
    peers = {
        "torch": partial(getattr(torch, name), *map(fb.to_torch, arrays), out=fb.to_torch(out)),
        "JAX": _donating(getattr(jnp, name), out, *arrays),
    }
    moved = sum(x.nbytes for x in (*arrays, out))
    return _case(partial(getattr(fb, name), *arrays, out=out), peers, target, moved)


def add():
    return _into("add", [values(), values(seed=1)], 0.95)


def exp():
    return _into("exp", [values()], 1)


def total():
    x = values()
    peers = {"torch": fb.to_torch(x).sum, "JAX": jitted(jnp.sum, x)}
    return _case(partial(fb.sum, x), peers, 0.95, x.nbytes, copy=False)


_gated = fb.fuse(lambda x, y, z: fb.silu(x) * y + z)


def fused():
    arrays = [values(seed=seed) for seed in range(3)]
    tensors = list(map(fb.to_torch, arrays))

    def eager(x, y, z):
        return functional.silu(x) * y + z

    peers = {
        "torch": partial(eager, *tensors),
        "JAX": jitted(lambda x, y, z: jax.nn.silu(x) * y + z, *arrays),
    }
    case = _case(partial(_gated, *arrays), peers, 2, 4 * arrays[0].nbytes)
    (compiled := partial(torch.compile(eager), *tensors))()
    case.peers.append((1, {"torch.compile": compiled}))
    return case


def softmax():
    x = values()
    peers = {"torch": partial(torch.softmax, fb.to_torch(x), -1), "JAX": jitted(jax.nn.softmax, x)}
    return _case(partial(fb.softmax, x), peers, 1.5, 2 * x.nbytes)


def rms_norm():
    x, weight = values(), values(seed=1)[0]

    def by_jax(x, weight):
        wide = x.astype("float32")
        return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6) * weight).astype(
            x.dtype
        )

    by_torch = partial(functional.rms_norm, fb.to_torch(x), SHAPE[1:], fb.to_torch(weight), 1e-6)
    return _case(
        partial(fb.rms_norm, x, weight),
        {"torch": by_torch, "JAX": jitted(by_jax, x, weight)},
        1.5,
        2 * x.nbytes,
    )


def _call(function, dtype, count, writes_out):
    arrays = [values(dtype, seed) for seed in range(count)]
    return partial(function, *arrays, **({"out": np.empty_like(arrays[0])} if writes_out else {}))


def in_fp8(function, count=1, writes_out=False):
    """`function` on `count` e4m3fn arrays, with our own bf16 kernel as the peer."""
    ours, wider = (_call(function, dtype, count, writes_out) for dtype in ("e4m3fn", "bf16"))
    return Case(ours, _error(ours), [(1, {"fewbits in bf16": wider})])


def without_allocating(function):
    """What a result costs: the system zeroes each of its pages when it is first written."""
    ours, fresh = (_call(function, "bf16", 1, writes_out) for writes_out in (True, False))
    return _case(ours, {"fewbits, allocating": fresh}, None, 2 * values().nbytes)


def broadcast_row():
    whole = _call(fb.add, "bf16", 2, True)
    ours = partial(fb.add, values(), values(seed=1)[0], **whole.keywords)
    return Case(ours, _error(ours), [(0.5, {"fewbits, contiguous": whole})])


def first_axis():
    ours = partial(fb.sum, values(), axis=0)
    return Case(
        ours,
        _error(ours),
        [(0.5, {"fewbits, contiguous": partial(fb.sum, values())})],
    )


CASES = {
    "add, bf16": add,
    "sum, bf16": total,
    "exp, bf16": exp,
    "fused silu(x) * y + z, bf16": fused,
    "softmax, bf16": softmax,
    "rms_norm, bf16": rms_norm,
    "softmax into `out`, bf16": partial(without_allocating, fb.softmax),
    "rms_norm into `out`, bf16": partial(without_allocating, fb.rms_norm),
    "add a row, bf16": broadcast_row,
    "sum the first axis, bf16": first_axis,
    "add, e4m3fn": partial(in_fp8, fb.add, 2, True),
    "sum, e4m3fn": partial(in_fp8, fb.sum),
    "exp, e4m3fn": partial(in_fp8, fb.exp, 1, True),
    "fused silu(x) * y + z, e4m3fn": partial(in_fp8, _gated, 3),
    "softmax, e4m3fn": partial(in_fp8, fb.softmax),
    "rms_norm, e4m3fn": partial(in_fp8, fb.rms_norm),
}
