"""`fake_quantize`, for training a model that is to be quantized."""

from __future__ import annotations

from fewbits.arrays.buffers import Array, as_buffer
from fewbits.formats.dtypes import Format
from fewbits.formats.rounding import Mode
from fewbits.formats.schemes import ScaleRule, Scheme, resolve_scheme
from fewbits.ops import gradients
from fewbits.ops.convert.quantize import dequantize, quantize
from fewbits.ops.staging import stageable


@stageable
def fake_quantize(
    x: Array,
    scheme: str | Scheme,
    *,
    scale_rule: ScaleRule | None = None,
    rounding: Mode = "nearest",
    seed: int | None = None,
    global_scale: Array | None = None,
) -> Array:
    """The values that `quantize` would store, in the dtype of `x`. The options are the same.

    The gradient passes straight through. A packed layer's weight that is in the scheme already is
    returned as it is, so a layer that calls this goes on working after `quantize_`.

    >>> fake_quantize(np.array([0.3, 1.1, -6.0]), "mxfp4").tolist()
    [0.5, 1.0, -6.0]
    """
    record = resolve_scheme("fake_quantize", scheme)
    if hasattr(x, "_is_stored_as"):  # a PackedWeight
        if x._is_stored_as(record):
            return x
        x = x.dequantize()

    def rounded(x: Array) -> Array:
        dtype = as_buffer("fake_quantize", x).spec.dtype
        if not isinstance(dtype, Format):
            raise TypeError(f"fake_quantize: x is {dtype}, but must be a float. Cast it first.")
        options = {"scale_rule": scale_rule, "rounding": rounding, "global_scale": global_scale}
        return dequantize(quantize(x, record, seed=seed, **options), dtype)  # type: ignore[arg-type]

    return gradients.straight_through(rounded, x) if gradients.wanted(x) else rounded(x)
