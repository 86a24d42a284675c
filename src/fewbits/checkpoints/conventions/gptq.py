"""GPTQ, as AutoGPTQ and GPTQModel write it. All is transposed: a column of words is a row of codes.

Version 1 stores each zero point less one, and version 2 as it is.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fewbits.arrays.quantized import Quantized
from fewbits.checkpoints.conventions import integers
from fewbits.checkpoints.conventions.integers import SCALES, require, transposed, words
from fewbits.checkpoints.settings import Settings
from fewbits.checkpoints.source import Source, Weight
from fewbits.formats.schemes import grid_shape
from fewbits.ops.convert.shuffle import unpack_codes

NAME = "GPTQ"
_WIDTHS = (2, 3, 4, 8)
_SHORTFALL = {"gptq": 1, "gptq_v2": 0}  # of the stored zero points


def applies(source: Source) -> bool:
    return source.method == "gptq"


def _shortfall(settings: Settings) -> int:
    key = "checkpoint_format" if "checkpoint_format" in settings.raw else "format"
    if settings.raw.get("is_marlin_format"):
        raise settings.refuse("is_marlin_format", "false, since Marlin's layout is not read")
    if (layout := settings.get(key, "gptq").lower()) not in _SHORTFALL:
        raise settings.refuse(key, " or ".join(_SHORTFALL))
    return _SHORTFALL[layout]


def _weight(source: Source, module: str, shortfall: int) -> Weight:
    settings, name = source.quantization, f"{module}.weight"
    codes, zeros, scale = (
        source.take(f"{module}.{x}", name) for x in ("qweight", "qzeros", "scales")
    )
    groups = source.tensors.pop(f"{module}.g_idx", None)
    for tensor, dtypes in ((codes, ("int32",)), (zeros, ("int32",)), (scale, SCALES)):
        require(tensor, dtypes)
    (count, outputs), bits = scale.shape, settings.get("bits", 4)
    group = integers.group_of(settings, "group_size")
    if settings.raw.get("dynamic"):  # some layers have settings of their own, as their shapes show
        bits = 32 * zeros.shape[1] // outputs
    if bits not in _WIDTHS:
        raise ValueError(f"{codes} has {bits} bits, but GPTQ is read in 2, 3, 4 and 8.")
    inputs = groups.shape[-1] if groups and groups.shape else 32 * codes.shape[0] // bits
    if settings.raw.get("dynamic") and inputs % count == 0 and inputs >= count:
        group = inputs // count
    if settings.raw.get("desc_act") and group and not groups:
        source.take(f"{module}.g_idx", name)
    shape = outputs, inputs
    symmetric, asymmetric = (integers.scheme_of(bits, x, (1, group), scale) for x in (True, False))
    require(codes, ("int32",), (words(inputs, bits), outputs))
    require(scale, SCALES, grid_shape(symmetric, shape)[::-1])
    require(zeros, ("int32",), (count, words(outputs, bits)))
    if groups:
        require(groups, ("int32", "int64"), (inputs,))
    is_symmetric = settings.raw.get("sym", True)

    def read() -> Quantized:
        zero, middle = unpack_codes(zeros.read().view(np.uint8), bits, outputs).T, 1 << bits - 1
        rows, scales = transposed(codes.read()).view(np.uint8), scale.read().T.copy()
        # Some files name the wrong version. In a symmetric one, the zero points show which it is.
        if is_symmetric and zero.min() == zero.max() and zero[0, 0] in (middle - 1, middle):
            return integers.quantized(rows, scales, None, symmetric, shape, groups)
        if shortfall and zero.max() == 255:
            raise ValueError(f"{zeros} stands for a zero point of 256, which no code has.")
        zero = np.ascontiguousarray(zero + np.uint8(shortfall))
        return integers.quantized(rows, scales, zero, asymmetric, shape, groups)

    scheme = symmetric if is_symmetric else asymmetric
    return integers.linear(source, name, shape, scheme, (codes, zeros, scale, groups), read)


def weights(source: Source) -> Iterator[Weight]:
    shortfall = _shortfall(source.quantization)
    for module in source.ending_in(".qweight"):
        yield _weight(source, module, shortfall)
