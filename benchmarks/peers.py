"""Every reasonable way that another library can do each job. The fastest sets the bar."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numkong
import numpy as np
import torch
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

import fewbits as fb

_NUMKONG = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3"}
_pool = ThreadPoolExecutor(fb.get_num_threads())


def _split(function, length):
    """Run `function(part)` over slices, on all cores, for libraries that have no threads."""
    step = -(-length // fb.get_num_threads())
    parts = [slice(start, start + step) for start in range(0, length, step)]
    return lambda: list(_pool.map(function, parts))


def jitted(function, *arrays):
    compiled, arguments = jax.jit(function), [jnp.asarray(array) for array in arrays]
    return lambda: compiled(*arguments).block_until_ready()


def _jax_into(x, out):
    """A JAX cast that reuses the buffer of its previous result, since JAX has no `out=`."""
    compiled = jax.jit(lambda x, old: x.astype(old.dtype), donate_argnums=1, keep_unused=True)
    source, state = jnp.asarray(x), [jnp.array(out)]

    def run():
        state[0] = compiled(source, state[0]).block_until_ready()

    return run


def cast(x, out):
    name = out.dtype.name
    ways = {
        "ml_dtypes": _split(lambda part: np.copyto(out[part], x[part], "unsafe"), x.size),
        "JAX": _jax_into(x, out),
    }
    if hasattr(torch, name):
        source, target = fb.to_torch(x), fb.to_torch(out)
        ways["torch"] = lambda: target.copy_(source)
    if name in _NUMKONG:
        short = _NUMKONG[name]
        ways["NumKong"] = _split(lambda part: numkong.astype(x[part], short, out=out[part]), x.size)
    return ways


def torchao(x, scheme):
    tensor = fb.to_torch(x)
    if scheme == "nvfp4":

        def run():
            factor = nvfp4_tensor.per_tensor_amax_to_scale(tensor.abs().max())
            return nvfp4_tensor.nvfp4_quantize(tensor, 16, factor)

        return {"torchao nvfp4_quantize": run}
    dtype = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}[scheme]
    return {"torchao to_mx": lambda: mx_tensor.to_mx(tensor, dtype, 32)}


def bf16_weights(x, weight):
    """`x @ weight.T` as people run it today, with both in bfloat16."""
    a, b = fb.to_torch(x), fb.to_torch(weight)
    ways = {"torch, bf16 weights": lambda: torch.nn.functional.linear(a, b)}
    if len(x) == 1:
        row = a[0]
        ways["torch mv, bf16 weights"] = lambda: torch.mv(b, row)
    else:
        ways["torch, bf16 weights, by upcasting"] = lambda: (a.float() @ b.float().T).bfloat16()
    ways["JAX, bf16 weights"] = jitted(lambda a, b: a @ b.T, x, weight)
    return ways


def numkong_fp8(x, codes):
    """NumKong needs both operands in fp8, and applies no scales."""
    row, threads = fb.cast(x, "e4m3fn"), fb.get_num_threads()
    packs = [numkong.dots_pack(part, dtype="e4m3") for part in np.array_split(codes, threads)]
    return {
        "NumKong packed": lambda: list(_pool.map(lambda p: numkong.dots_packed(row, p), packs)),
        "NumKong cdist": lambda: numkong.cdist(
            codes, row, metric="dot", threads=threads, out_dtype="float32"
        ),
    }


def product(x, weight, result):
    """`x @ weight.T` for plain operands of one dtype."""
    a, b, dtype = fb.to_torch(x), fb.to_torch(weight), getattr(torch, result)
    short = _NUMKONG[x.dtype.name]

    def by_numkong():
        packed = numkong.dots_pack(weight, dtype=short)
        _split(lambda part: numkong.dots_packed(x[part], packed), len(x))()

    def widened(a, b):
        return (a.astype("float32") @ b.astype("float32").T).astype(result)

    ways = {
        "torch by upcasting to float32": lambda: (a.float() @ b.float().T).to(dtype),
        "NumPy by upcasting": lambda: widened(x, weight),
        "JAX": jitted(lambda a, b: jnp.matmul(a, b.T, preferred_element_type=result), x, weight),
        "JAX by upcasting": jitted(widened, x, weight),
        "NumKong": by_numkong,
    }
    if x.itemsize == 2:
        return {**ways, "torch": lambda: a @ b.T}
    one = torch.ones(())
    return {
        **ways,
        "torch by upcasting to bf16": lambda: a.bfloat16() @ b.bfloat16().T,
        "torch _scaled_mm": lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=dtype),
    }
