"""The backward pass of `matmul` and `linear`, whose gradients are products themselves."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fewbits.arrays.buffers import Array
from fewbits.arrays.libraries import imported, library_of
from fewbits.arrays.quantized import Quantized, parts_of
from fewbits.ops import gradients
from fewbits.ops.convert.blocked import Blocked
from fewbits.ops.functions import ufuncs
from fewbits.ops.functions.fuse import fuse
from fewbits.plan import dispatch


def _silu_slope(z: Any) -> Any:
    return ufuncs.sigmoid(z) + ufuncs.silu(z) * ufuncs.sigmoid(-z)


def _gelu_slope(z: Any) -> Any:
    density = ufuncs.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    return 0.5 + 0.5 * ufuncs.erf(z * math.sqrt(0.5)) + z * density


def _gelu_tanh_slope(z: Any) -> Any:
    near, gain = ufuncs.clip(z, -30, 30), math.sqrt(8 / math.pi)
    u = gain * near * (1 + 0.044715 * near * near)
    return ufuncs.sigmoid(u) * (1 + ufuncs.sigmoid(-u) * gain * near * (1 + 0.134145 * near * near))


SLOPES: dict[Any, Callable[[Any], Any]] = {
    ufuncs.relu: lambda z: z > 0,
    ufuncs.silu: _silu_slope,
    ufuncs.gelu: _gelu_slope,
    ufuncs.gelu_tanh: _gelu_tanh_slope,
}


@fuse
def _through(upstream: Any, z: Any, slope: Callable[[Any], Any]) -> Any:
    gain = slope(z)  # relu's is boolean: where it is false, not even an infinity passes
    passed = ufuncs.where(gain, upstream, 0) if gain.dtype == bool else upstream * gain
    return passed.astype(upstream.dtype if upstream.dtype.itemsize > 1 else "bf16")


class _ShapeAndDtype(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


def _tensors_within(x: object) -> list[Array]:
    """The tensors inside `x`. Saving them lets torch refuse a gradient if they have changed."""
    parts = [x.storage] if isinstance(x, Blocked) else []
    if isinstance(x, Quantized):
        parts = parts_of(x)
    return [p for p in parts if library_of(p) == "torch" and not p.is_inference()]


class DifferentiableProduct(NamedTuple):
    """A product that torch can differentiate. `multiply` is `matmul`; the rest are its options."""

    multiply: Callable[..., Array]
    flips: tuple[bool, bool]
    scale: Any
    slope: Callable[[Any], Any] | None

    def __call__(
        self, forward: Callable[..., Array], a: Array, b: Array, bias: Array | None
    ) -> Array:
        def keeping(a: Array, b: Array, bias: Array | None) -> tuple[Array, Sequence[Any]]:
            # An operand is saved only for the other's gradient, or to recompute the activation.
            kept = [a, b]
            for i, x in enumerate((a, b)):
                if not (self.slope or wants[1 - i]):
                    kept[i] = _ShapeAndDtype(tuple(x.shape), getattr(x, "dtype", None))
            held = [part for x in kept for part in _tensors_within(x)]
            return forward(a, b, bias), (*kept, bias if self.slope else None, *held)

        wants = gradients.wanted(a), gradients.wanted(b)
        return gradients.differentiable(keeping, self._backward, a, b, bias)

    def _backward(
        self, needed: Sequence[bool], upstream: Array, a: Any, b: Any, bias: Array | None, *_: Array
    ) -> list[Array | None]:
        torch, (flip_a, flip_b) = imported("torch"), self.flips
        is_double = torch.float64 in (getattr(x, "dtype", None) for x in (a, b, upstream))
        wide = torch.float64 if is_double else torch.float32
        with dispatch.same_back_end():
            if self.slope:
                options = {"transpose_a": flip_a, "transpose_b": flip_b, "scale": self.scale}
                z = self.multiply(a, b, bias=bias, out_dtype=wide, **options)
                upstream = _through(upstream, z, self.slope)
            d_bias = upstream.to(wide) if needed[2] else None
            # As matrices: a vector on the left is a row, and on the right it is a row transposed.
            flip_a, flip_b = flip_a and len(a.shape) > 1, flip_b or len(b.shape) == 1
            upstream = upstream if len(b.shape) > 1 else upstream[..., None]
            upstream = upstream if len(a.shape) > 1 else upstream[..., None, :]
            d_a = self._gradient(upstream, a, flip_a, b, not flip_b, wide) if needed[0] else None
            d_b = self._gradient(upstream.mT, b, not flip_b, a, flip_a, wide) if needed[1] else None
        return [d_a, d_b, d_bias]

    def _gradient(
        self, upstream: Array, own: Any, is_flipped: bool, other: Array, flip: bool, wide: Any
    ) -> Array:
        """The gradient of the operand `own`, given `upstream` as (..., own's rows, other's rows).

        Each operand is (..., rows, K), or the transpose if flagged: `own` by `is_flipped`, and
        `other` by `flip`.
        """
        is_plain = library_of(other) == "torch"
        if len(other.shape) == 1:
            other = other[None]
        if (
            is_plain and len(own.shape) <= 2 < upstream.ndim
        ):  # fold the batch axes into the summed axis
            other = (other.mT if flip else other).flatten(0, -2)
            upstream, flip = upstream.mT.flatten(0, -2).mT, False
        is_summed = math.prod(upstream.shape[:-2]) != math.prod(own.shape[:-2])
        options = {"scale": self.scale, "out_dtype": wide if is_summed else own.dtype}
        if is_flipped:
            return self.multiply(other, upstream, transpose_a=not flip, transpose_b=True, **options)
        return self.multiply(upstream, other, transpose_b=flip, **options)
