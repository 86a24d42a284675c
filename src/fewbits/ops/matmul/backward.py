"""The backward pass of `matmul` and `linear`, whose gradients are products themselves."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fewbits.arrays.buffers import Array
from fewbits.arrays.libraries import library_of
from fewbits.arrays.quantized import Quantized, parts_of
from fewbits.formats.dtypes import BFLOAT16, FLOAT32, FLOAT64, resolve
from fewbits.ops import gradients
from fewbits.ops.convert.blocked import Blocked
from fewbits.ops.convert.cast import cast
from fewbits.ops.functions import derivatives
from fewbits.ops.matmul.pack import Packed
from fewbits.ops.tracing.captured import value_of
from fewbits.plan.graph import Graph


class _ShapeAndDtype(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


def _tensors_within(x: object) -> list[Array]:
    """The tensors inside `x`. Saving them lets torch refuse a gradient if they have changed."""
    parts = [x.storage] if isinstance(x, Blocked) else []
    if isinstance(x, Quantized):
        parts = parts_of(x)
    return [p for p in parts if library_of(p) == "torch" and not p.is_inference()]


def _as_rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class DifferentiableProduct(NamedTuple):
    """A product that can be differentiated. `multiply` is `matmul`; the rest are its options."""

    multiply: Callable[..., Array]
    flips: tuple[bool, bool]
    scale: Any
    activation: Graph | None

    def __call__(
        self, forward: Callable[..., Array], a: Array, b: Array, bias: Array | None
    ) -> Array:
        def keeping(a: Array, b: Array, bias: Array | None) -> tuple[Array, Sequence[Any]]:
            # An operand is saved only for the other's gradient, or to recompute the activation.
            kept = [a, b]
            for i, x in enumerate((a, b)):
                if not (self.activation or wants[1 - i]):
                    kept[i] = _ShapeAndDtype(tuple(x.shape), getattr(x, "dtype", None))
            held = [part for x in kept for part in _tensors_within(x)]
            return forward(a, b, bias), (*kept, bias if self.activation else None, *held)

        wants = gradients.wanted(a), gradients.wanted(b)
        return gradients.differentiable(keeping, self._backward, a, b, bias)

    def _backward(
        self, needed: Sequence[bool], upstream: Array, a: Any, b: Any, bias: Array | None, *_: Array
    ) -> list[Array | None]:
        flip_a, flip_b = self.flips
        known = [resolve("matmul", x.dtype) for x in (upstream, a, b) if getattr(x, "dtype", None)]
        wide = FLOAT64 if FLOAT64 in known else FLOAT32
        if graph := self.activation:
            options = {"transpose_a": flip_a, "transpose_b": flip_b, "scale": self.scale}
            z = self.multiply(a, b, bias=bias, out_dtype=graph.outputs[0].dtype, **options)
            sweep, dtype = (
                derivatives.Sweep.of(z.shape, ()),
                known[0] if known[0].bits > 8 else BFLOAT16,
            )
            numbers = [value_of(graph.steps[i]) for i in graph.numbers("constant")]
            given = graph.without_constants(), sweep, [z], numbers, [upstream], [dtype]
            (upstream,) = derivatives.gradients("matmul", *given)
        d_bias = cast(upstream, wide) if needed[2] else None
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
        is_plain = not isinstance(other, Quantized | Packed | Blocked)
        if len(other.shape) == 1:
            other = other[None]
        if is_plain and len(own.shape) <= 2 < upstream.ndim:  # batch axes join the summed one
            other = _as_rows(other.mT if flip else other)
            upstream, flip = _as_rows(upstream.mT).mT, False
        is_summed = math.prod(upstream.shape[:-2]) != math.prod(own.shape[:-2])
        options = {"scale": self.scale, "out_dtype": wide if is_summed else own.dtype}
        if is_flipped:
            return self.multiply(other, upstream, transpose_a=not flip, transpose_b=True, **options)
        return self.multiply(upstream, other, transpose_b=flip, **options)
