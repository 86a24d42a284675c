"""A GPU's conversion instructions, used only where they give the same bits as the portable code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeGuard

from fewbits.arrays.devices import BF16_MATRIX, FP8_MATRIX, ROUNDS_TO_FP8, Gpu
from fewbits.backends.gpu.language import Tile
from fewbits.backends.shared.decode import field_mask, fits_half
from fewbits.backends.shared.types import BF16, F16, F32, F64, I32, U8, U16, U32, Type
from fewbits.backends.shared.values import Isa, maximum, select
from fewbits.formats import dtypes
from fewbits.formats.dtypes import BFLOAT16, E4M3FN, FLOAT16, FLOAT32, DType, Format
from fewbits.formats.rounding import Rounding

OCP = {E4M3FN: Type("e4m3fn", 8), dtypes.FLOATS["float8_e5m2"]: Type("e5m2", 8)}
E4M3FNUZ = dtypes.FLOATS["float8_e4m3fnuz"]
FNUZ = {E4M3FNUZ: Type("e4m3fnuz", 8), dtypes.FLOATS["float8_e5m2fnuz"]: Type("e5m2fnuz", 8)}
# The formats that Triton has types for.
TYPES = {dtypes.FLOAT64: F64, FLOAT32: F32, BFLOAT16: BF16, FLOAT16: F16, **OCP, **FNUZ}


def _encode_finite(values: Tile, fmt: Format) -> Tile:
    """Round to a format with no infinity or NaN, by adding a power of two to drop the low bits."""
    size, dropped = abs(values), FLOAT32.mantissa_bits - fmt.mantissa_bits
    size = select(size < fmt.max, size, fmt.max)
    lowest = fmt.min_exponent + FLOAT32.bias
    binade = maximum(size.view(I32) & 0x7F800000, lowest << 23)
    steps = binade.view(F32).fma(2.0**dropped, size).view(I32)
    code = steps + (binade >> dropped) - (lowest << fmt.mantissa_bits)
    negative = values.view(I32) <= -0x800000  # from -0 to minus infinity
    return select(negative, code + dtypes.sign_bit(fmt), code).to(U8)


def decodes_in_pairs(dtype: DType) -> TypeGuard[Format]:
    if not isinstance(dtype, Format) or not fits_half(dtype) or not dtype.has_negative_zero:
        return False
    return dtype.exponent_bits >= 4 or not dtype.has_nan


def half_pair(words: Tile, fmt: Format, at: int) -> list[Tile]:
    """Decode two codes at once: those that start at bit `at` of each 16-bit half of a word.

    As in `through_half`, the bias is not adjusted, so they are 2^(15 - fmt.bias) times too small.
    """
    both, up = 0x10001, 16 - fmt.bits - at
    down = FLOAT16.exponent_bits - fmt.exponent_bits - up
    aligned = words >> down if down > 0 else words << -down
    pair = aligned & (field_mask(fmt, FLOAT16) & 0x7FFF) * both
    if fmt.has_nan and fmt.exponent_bits == 4:  # only a special code carries into bit 14
        first_special = (dtypes.max_code(fmt) + 1) << (10 - fmt.mantissa_bits)
        pair |= (pair + (0x4000 - first_special) * both) & 0x4000 * both
    pair |= (words << up) & 0x8000 * both
    return [half.to(U16).view(F16).to(F32) for half in (pair, pair >> 16)]


@dataclass(frozen=True)
class GpuIsa(Isa[Tile]):
    """The primitives for tiles. AMD's conversions go unused: Triton emulates some, inexactly."""

    gpu: Gpu

    def _nvidia_has(self, feature: str) -> bool:
        return self.gpu.runtime == "cuda" and feature in self.gpu.features

    @property
    def converts_half(self) -> bool:
        return True

    def multiply_add(self, a: Tile, b: Tile | float, c: Tile | float) -> Tile:
        return a.fma(b, c)

    def decodes(self, dtype: DType) -> bool:
        return dtype == E4M3FN and self._nvidia_has(FP8_MATRIX)

    def decode(self, codes: Tile, dtype: DType) -> Tile | None:
        return codes.view(OCP[E4M3FN]).to(F16) if self.decodes(dtype) else None

    def encode(self, values: Tile, fmt: Format, rounding: Rounding) -> Tile | None:
        if values.type != F32 or rounding.mode != "nearest":
            return None
        if fmt == BFLOAT16 and rounding.saturation == "none" and self._nvidia_has(BF16_MATRIX):
            return values.to(BF16).view(U16)
        if not fmt.has_nan and fmt in dtypes.FLOATS.values():
            return _encode_finite(values, fmt)
        if fmt not in OCP or not self._nvidia_has(ROUNDS_TO_FP8):
            return None
        if rounding.saturation == "finite" and not fmt.has_infinity:
            values = values.fma(0.0, values)  # changes nothing but infinity, into NaN
        elif rounding.saturation != "all":
            return None
        return values.to(OCP[fmt]).view(U8)

    def exactly(self, values: Tile, fmt: Format) -> Tile:
        """Values that `fmt` holds, in Triton's type for it."""
        if fmt == BFLOAT16 and not self._nvidia_has(BF16_MATRIX):
            return (values.view(U32) >> 16).to(U16).view(BF16)
        return values.to(TYPES[fmt])
