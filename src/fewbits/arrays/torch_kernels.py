"""The vendors' kernels that torch brings, called on a GPU's buffers with our rules of precision."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fewbits.arrays.buffers import Array, Buffer, Spec
from fewbits.arrays.gpu_libraries import Site

# By default torch lets cuBLAS add the parts of a long sum in 16 bits. There is no argument for it.
_NARROWING = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
_lock = threading.Lock()


def tensor(buffer: Buffer, spec: Spec) -> Array:
    """A buffer's memory as a plain tensor of that description."""
    site, size = spec.site, spec.dtype.itemsize
    raw = site.raw(buffer.owner, buffer.address - site.address(buffer.owner), spec.span[1])
    return raw.view(spec.native_dtype).as_strided(spec.shape, [n // size for n in spec.strides])


@contextmanager
def _float32_sums(torch: Any) -> Iterator[None]:
    """Another thread's products may meanwhile get float32 sums too, which does them no harm."""
    settings = torch.backends.cuda.matmul
    with _lock:
        allowed = [name for name in _NARROWING if getattr(settings, name)]
        try:
            for name in allowed:
                setattr(settings, name, False)
            yield
        finally:
            for name in allowed:
                setattr(settings, name, True)


def product(site: Site, a: Array, b: Array, bias: Array | None, out: Array) -> None:
    """`out = a @ b.T + bias`, in 16 bits. Without a bias, `out` may be float32."""
    torch = site.module
    with _float32_sums(torch):  # autocast leaves calls with `out=` alone
        if bias is not None:
            torch.addmm(bias, a, b.T, out=out)
        elif out.dtype == a.dtype:
            torch.mm(a, b.T, out=out)
        else:
            torch.mm(a, b.T, out_dtype=out.dtype, out=out)


def fp8_product(site: Site, a: Array, b: Array, scales: list[Array], out: Array) -> None:
    """`out = a @ b.T`, where each side has one scale, or a column of them.

    `torch.nn.functional.scaled_mm` is the public name, but it has no `out=`.
    """
    options = {"out_dtype": out.dtype, "use_fast_accum": False, "out": out}
    site.module._scaled_mm(a, b.T, scales[0], scales[1].T, **options)


def has_flash_attention(site: Site) -> bool:
    """Without it, torch may fall back to memory that is quadratic in the lengths."""
    cuda = site.module.backends.cuda
    return bool(cuda.is_flash_attention_available() and cuda.flash_sdp_enabled())


def attention(site: Site, q: Array, k: Array, v: Array, causal: bool, scale: float) -> Array:
    """A new contiguous tensor, by the fused kernel that torch prefers."""
    if scale < 0:  # the kernels take each row's maximum before they scale it
        q, scale = -q, -scale
    torch, grouped = site.module, q.shape[1] != k.shape[1]
    # The operator itself, since a program may have put ours in place of `torch.nn.functional`'s.
    function = torch.ops.aten.scaled_dot_product_attention
    with torch.autocast("cuda", enabled=False):
        return function(q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped).contiguous()
