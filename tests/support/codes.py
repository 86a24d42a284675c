"""The oracles for quantized arrays. They need no gfloat, so the GPU tests can run without it."""

import math

import ml_dtypes
import numpy as np


def raw_codes(q):
    """A Quantized's codes, one per byte, by reading each row as one little-endian integer."""
    data, bits = np.asarray(q.data).view(np.uint8), q.scheme.element.bits
    rows = data.reshape(math.prod(q.shape[:-1]), math.prod(data.shape[-1:]))
    position = np.arange(math.prod(q.shape[-1:])) * bits
    padded = np.pad(rows, ((0, 0), (0, 1))).astype(int)
    pairs = padded[:, position // 8] + 256 * padded[:, position // 8 + 1]
    return (pairs // 2 ** (position % 8) % 2**bits).astype(np.uint8).reshape(q.shape)


def packed_codes(codes, bits):
    """The inverse of `raw_codes`. Negative integers become two's complement."""
    planes = np.asarray(codes)[..., None].astype(int) >> np.arange(bits) & 1
    return np.packbits(planes.reshape(*planes.shape[:-2], -1).astype(np.uint8), -1, "little")


def codes_of(q):
    """The values of a Quantized's codes, before they are scaled."""
    codes, element = raw_codes(q), q.scheme.element
    if element.name.startswith("float") and hasattr(ml_dtypes, element.name):
        return codes.view(element.name)
    if "int" not in element.name:
        return np.take(element.values, codes, mode="clip")
    is_negative = (codes >> element.bits - 1).astype(bool) & (element.name[0] != "u")
    return (codes - is_negative * 2**element.bits) / (64 if element.name == "ocp_int8" else 1)


def spread(grid, block, shape):
    """A grid's entry for each element, in float32."""
    grid = np.asarray(grid).astype(np.float32)
    for axis, size in zip((-1, -2), reversed(block or ()), strict=False):
        if size and -axis <= grid.ndim:
            grid = grid.repeat(size, axis).take(range(shape[axis]), axis)
    return grid


def dequantized(q):
    """A Quantized's values, by ml_dtypes and repetition."""

    def each(grid, above=None):
        own = spread(grid, q.scheme.block, q.shape)
        return own if above is None else own * spread(above, q.scheme.super_block, q.shape)

    with np.errstate(all="ignore"):
        scale = each(q.scale, q.super_scale) * np.float32(q.global_scale or 1)
        codes = codes_of(q).astype(np.float32)
        codes = codes if q.zero_point is None else codes - each(q.zero_point)
        values = codes * (scale / np.float32(q.global_divisor or 1))
        return values if q.offset is None else values + each(q.offset, q.super_offset)


def rounded_to_int8(x):
    """What `activations="int8"` makes of each row, in float64, a block at a time."""
    x = np.asarray(x).astype(np.float32)
    result = np.empty(x.shape)
    for start in range(0, x.shape[-1], 32):
        block = x[..., start : start + 32]
        scale = np.maximum(abs(block).max(-1, keepdims=True) / np.float32(127), np.float32(2**-126))
        result[..., start : start + 32] = np.rint(block / scale).astype(float) * scale
    return result
