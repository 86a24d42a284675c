"""Codes to float64 and back, straight from the definitions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays.operands import Globals, Grid
from fewbits.formats import dtypes
from fewbits.formats.codebooks import Codebook
from fewbits.formats.dtypes import BOOL, FLOAT64, INT8, DType, Format, Integer, max_code, sign_bit
from fewbits.formats.rounding import NOISE_BITS, NOISE_MIXER, Mode, Rounding

Values: TypeAlias = NDArray[Any]


def bits(array: Values) -> Values:
    return array.view(f"u{array.itemsize}")


def values_of(array: Values, dtype: DType) -> Values:
    """Floats as float64, and integers as they are."""
    if isinstance(dtype, Codebook):
        return np.asarray(np.take(dtype.values, bits(array), mode="clip"))
    if dtype == BOOL:
        return np.asarray(bits(array) != 0, np.uint8)
    if isinstance(dtype, Integer):
        if dtypes.in_numpy(dtype):
            return array.view(dtype.name)
        field = (bits(array).astype(np.int64) >> dtype.low_bit) % 2**dtype.bits
        return np.asarray((field - (field > dtype.max) * 2**dtype.bits) * float(dtype.unit))
    codes = bits(array).astype(np.uint64)
    magnitude = (codes % np.uint64(sign_bit(dtype))).astype(np.int64)
    field, mantissa = np.divmod(magnitude, 2**dtype.mantissa_bits)
    normal = (field > 0) | (not dtype.subnormals)
    exponent = np.where(normal, field - dtype.bias, dtype.min_exponent)
    significand = mantissa + normal * 2**dtype.mantissa_bits
    values = np.ldexp(significand.astype(np.float64), exponent - dtype.mantissa_bits)
    values = np.where(magnitude > max_code(dtype), np.nan, values)
    if dtype.has_infinity:
        values = np.where(magnitude == max_code(dtype) + 1, np.inf, values)
    if dtypes.has_nan_for_zero(dtype):
        values = np.where(codes == sign_bit(dtype), np.nan, values)
    return np.where(codes & np.uint64(sign_bit(dtype) * dtype.signed), -values, values)


class Affine(NamedTuple):
    """What a block's codes mean, in float32: `(code - zero_point) * scale + offset`."""

    scale: Values
    zero_point: Values | None
    offset: Values | None

    @staticmethod
    def of(entries: Iterable[tuple[Grid, Values]], globals: Globals) -> Affine:
        """From the stored entries that each grid has for some elements."""
        found = {grid.role: values_of(x, grid.spec.dtype).astype(np.float32) for grid, x in entries}
        factor, divisor = np.array(globals, np.float32)
        scale = found["scale"] * found.get("super_scale", factor) / divisor
        offset = found["offset"] * found.get("super_offset", 1) if "offset" in found else None
        return Affine(scale, found.get("zero_point"), offset)

    def values(self, codes: Values) -> Values:
        codes = codes.astype(np.float32)
        scaled = (codes if self.zero_point is None else codes - self.zero_point) * self.scale
        return (scaled if self.offset is None else scaled + self.offset).astype(np.float64)


def noise(index: Values, key: int) -> Values:
    return random_word(index, key) >> (32 - NOISE_BITS)


def random_word(index: Values, key: int) -> Values:
    def mix(state: Values) -> Values:
        for shift, multiplier in NOISE_MIXER:
            state = (state ^ state >> shift) * multiplier % 2**32
        return state

    index = index.astype(np.uint64)
    state = mix(index % 2**32 ^ key % 2**32)
    return mix((state + index // 2**32 + key // 2**32) % 2**32)


def _round_steps(
    whole: Values, fraction: Values, odd: Values, negative: Values, mode: Mode, random: Values
) -> Values:
    away: dict[Mode, Callable[[], Values | bool]] = {
        "nearest": lambda: (fraction > 0.5) | ((fraction == 0.5) & odd),
        "nearest_away": lambda: fraction >= 0.5,
        "toward_zero": lambda: False,
        "up": lambda: (fraction > 0) & ~negative,
        "down": lambda: (fraction > 0) & negative,
        "odd": lambda: (fraction > 0) & ~odd,
        "stochastic": lambda: np.floor(fraction * 2**NOISE_BITS) + random >= 2**NOISE_BITS,
    }
    rounded: Values = whole + away[mode]()
    return rounded


def _split(values: Values, fmt: Format) -> tuple[Values, Values]:
    """The magnitude as a float64, and the part of a 64-bit integer that it cannot hold."""
    if values.dtype.kind == "f":
        return np.abs(values), np.zeros_like(values)
    size = np.where(values < 0, -values.astype(np.uint64), values.astype(np.uint64))
    excess = np.frexp((size >> 53).astype(np.float64))[1].astype(np.uint64)
    kept = size >> excess
    rest = size - (kept << excess)
    if fmt != FLOAT64:  # rounding to odd leaves a later, coarser rounding correct
        kept, rest = kept | (rest > 0), rest * 0
    return (kept << excess).astype(np.float64), rest.astype(np.float64)


def round_to(values: Values, fmt: Format, rounding: Rounding, random: Values) -> Values:
    """Round to the values of `fmt`, which are returned as float64."""
    mode, saturation = rounding
    size, rest = _split(values, fmt)
    negative = np.signbit(values)
    exponent = np.maximum(np.frexp(size)[1] - 1, fmt.min_exponent)
    # Far below the smallest step only being nonzero matters, so do not let it underflow.
    steps = np.where(size != 0, np.maximum(np.ldexp(size, fmt.mantissa_bits - exponent), 1e-99), 0)
    whole = np.floor(steps)
    fraction = steps - whole + np.ldexp(rest, fmt.mantissa_bits - exponent)
    odd = (whole + (exponent - fmt.min_exponent) * (fmt.mantissa_bits == 0)) % 2 == 1
    if not fmt.subnormals:  # its codes start one step up, and its ties go up
        odd = ~odd | (mode != "odd")
    whole = _round_steps(whole, fraction, odd, negative, mode, random)
    result = np.ldexp(whole, exponent - fmt.mantissa_bits)

    inward = np.where(negative, mode == "up", mode == "down") | (mode in ("toward_zero", "odd"))
    clamps = np.isfinite(size) & (inward | (saturation == "finite")) | (saturation == "all")
    overflow = np.where(clamps, fmt.max, np.inf if fmt.has_infinity else np.nan)
    result = np.where((result > fmt.max) | np.isinf(size), overflow, result)
    if not fmt.subnormals:
        result = np.where(size == 0, np.nan, np.maximum(result, fmt.smallest_normal))
    if not fmt.signed:
        return np.where(values < 0, np.nan, result)
    result = np.where(negative & ((result != 0) | fmt.has_negative_zero), -result, result)
    return result if fmt.has_nan else np.where(np.isnan(size), fmt.max, result)


def _codes_of(values: Values, fmt: Format) -> Values:
    size = np.where(np.isfinite(values), np.abs(values), 0)
    exponent = np.frexp(np.maximum(size, fmt.smallest_normal))[1].astype(np.int64) - 1
    steps = np.ldexp(size, fmt.mantissa_bits - exponent).astype(np.int64)
    codes = (exponent + fmt.bias - 1) * 2**fmt.mantissa_bits + steps
    codes = np.where(np.isinf(values), max_code(fmt) + 1, codes).astype(np.uint64)
    codes += np.signbit(values) * np.uint64(sign_bit(fmt))
    codes = np.where(np.isnan(values), np.uint64(dtypes.nan_code(fmt)), codes)
    return codes.astype(f"u{fmt.itemsize}")


def _to_integer(values: Values, dtype: Integer, mode: Mode, random: Values) -> Values:
    if values.dtype.kind != "f":
        own = np.iinfo(values.dtype)
        clipped = np.clip(values, max(dtype.min, own.min), min(dtype.max, own.max))
        return np.asarray(clipped, dtype.name)
    size = np.abs(np.nan_to_num(values))
    whole = np.floor(size)
    rounded = _round_steps(whole, size - whole, whole % 2 == 1, values < 0, mode, random)
    rounded = np.maximum(np.copysign(rounded, values), float(dtype.min))
    too_big = rounded >= float(dtype.max + 1)
    fitting = np.where(too_big, 0, rounded).astype(dtype.name)
    return np.where(too_big, np.array(dtype.max, dtype.name), fitting)


def nearest_codes(values: Values, codebook: Codebook, random: Values | None = None) -> Values:
    """The codes nearest to values in float32, the lower in a tie. `random` makes it stochastic."""
    table, codes = np.unique(codebook.values, return_index=True)
    values = np.nan_to_num(values.astype(np.float32), nan=table[0]).astype(np.float64)
    below = np.clip(np.searchsorted(table, values, "right") - 1, 0, table.size - 2)
    low, high = table[below], table[below + 1]
    if random is None:
        return np.asarray(codes[below + (values > (low + high) / 2)], np.uint8)
    fraction = (values - low).astype(np.float32) / (high - low).astype(np.float32)
    return np.asarray(codes[below + (fraction * 2**NOISE_BITS >= 2**NOISE_BITS - random)], np.uint8)


def to_codes(
    values: Values, element: DType, rounding: Rounding, random: Values, zero_point: Values | None
) -> Values:
    """The bytes that hold a scheme's codes for values that are already divided by their scales."""
    if isinstance(element, Codebook):
        return nearest_codes(values, element, random if rounding.mode == "stochastic" else None)
    if isinstance(element, Format):
        return narrow(values, element, rounding, random).view(np.uint8)
    whole = _to_integer(values / element.unit, Integer(16, True), rounding.mode, random).astype(int)
    whole += 0 if zero_point is None else zero_point.astype(int)
    lowest = -127 if element == INT8 else element.min
    return np.asarray(np.clip(whole, lowest, element.max) % 2**element.bits, np.uint8)


def narrow(values: Values, dtype: DType, rounding: Rounding, random: Values) -> Values:
    """Round to an array of `dtype`. Only stochastic rounding reads `random`."""
    if isinstance(dtype, Integer):
        return _to_integer(values, dtype, rounding.mode, random)
    assert isinstance(dtype, Format)
    codes = _codes_of(round_to(values, dtype, rounding, random), dtype)
    return codes.view(dtypes.numpy_dtype(dtype))


def loses_nan(values: Values, dtype: DType) -> bool:
    return isinstance(dtype, Format) and not dtype.has_nan and bool(np.isnan(values).any())
