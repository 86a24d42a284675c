"""Rounding to a scheme's element: a float, a narrow integer or a codebook."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from fewbits.backends.shared.decode import decode
from fewbits.backends.shared.encode import encode
from fewbits.backends.shared.types import F32, I32, U8, U32, sint
from fewbits.backends.shared.values import Isa, V, minimum, select
from fewbits.formats.codebooks import Codebook
from fewbits.formats.dtypes import FLOAT32, DType, Format, Integer
from fewbits.formats.elements import span
from fewbits.formats.rounding import NOISE_BITS, Rounding

_INT16 = Integer(16, signed=True)


class _Ladder(NamedTuple):
    """A codebook's distinct values in rising order, padded to a power of two with the last."""

    values: list[float]
    codes: list[float]
    midpoints: list[float]  # rounded down to float32, which keeps `x > midpoint` exact
    size: int


@cache
def _ladder(codebook: Codebook) -> _Ladder:
    values, codes = np.unique(codebook.values, return_index=True)
    exact = (values[1:] + values[:-1]) / 2
    near = exact.astype(np.float32)
    midpoints = np.where(near > exact, np.nextafter(near, -np.inf), near).tolist()
    padding = (1 << (values.size - 1).bit_length()) - values.size
    values, codes = (np.pad(x, (0, padding), "edge").tolist() for x in (values, codes))
    return _Ladder(values, codes, midpoints + [np.inf] * (padding + 1), len(midpoints) + 1)


def _rank(isa: Isa[V], values: V, limits: list[float]) -> V:
    """How many of the rising `limits` each value exceeds, by bisection. The last is never tried."""
    rank = (values > limits[len(limits) // 2 - 1]).to(U32)
    for level in range(1, len(limits).bit_length() - 1):
        step = len(limits) >> level
        rank = rank + rank + (values > isa.look_up(limits[step // 2 - 1 :: step], rank)).to(U32)
    return rank


def _clamped(values: V, lowest: float, highest: float) -> V:
    """NaN becomes the lowest."""
    return minimum(select(values > lowest, values, lowest), highest)


def _magic(values: V) -> float:
    """A number whose last place is 1, so that adding it rounds a small value to an integer."""
    return 1.5 * 2.0 ** (23 if values.type.bits == 32 else 52)


def nearest(isa: Isa[V], values: V, element: DType) -> V:
    """The element's nearest finite value, in float32. NaN gives the lowest."""
    if isinstance(element, Format):
        codes = encode(isa, _clamped(values, *span(element)), element, Rounding("nearest", "none"))
        return decode(isa, codes, element, FLOAT32)
    if isinstance(element, Codebook):
        ladder = _ladder(element)
        return isa.look_up(ladder.values, _rank(isa, values, ladder.midpoints))
    assert isinstance(element, Integer)
    magic = _magic(values) * element.unit
    return _clamped(values, *span(element)) + magic - magic


def _codebook_codes(isa: Isa[V], values: V, codebook: Codebook, random: V | None) -> V:
    ladder = _ladder(codebook)
    if random is None:
        rank = _rank(isa, values, ladder.midpoints)
    else:
        upper = ladder.values[1:] + ladder.values[-1:]
        rank = minimum(_rank(isa, values, upper), ladder.size - 2)
        low, high = isa.look_up(ladder.values, rank), isa.look_up(upper, rank)
        needed = ((1 << NOISE_BITS) - random).to(I32).to(F32)
        rank += ((values - low) / (high - low) * 2.0**NOISE_BITS >= needed).to(U32)
    is_in_order = ladder.codes[: ladder.size] == list(range(ladder.size))
    return rank.to(U8) if is_in_order else isa.look_up(ladder.codes, rank).to(I32).to(U8)


def _integer_codes(
    isa: Isa[V], values: V, element: Integer, rounding: Rounding, random: V | None, zero: V | None
) -> V:
    lowest, highest = (end / element.unit for end in span(element))
    values = values if element.unit == 1 else values * (1 / element.unit)
    limits = (lowest, highest) if zero is None else (-256, 256)
    values = _clamped(select(values.eq(values), values, 0.0), *limits)
    if rounding.mode == "nearest":
        whole = (values + _magic(values)).view(sint(values.type.bits)).to(I32)
    else:
        whole = encode(isa, values, _INT16, rounding, random).to(I32)
    if zero is not None:
        whole = (whole << 16 >> 16) + zero.to(I32)
        whole = minimum(select(whole > 0, whole, 0), element.max)
    return whole.to(U8) & (1 << element.bits) - 1


def codes_of(
    isa: Isa[V], values: V, element: DType, rounding: Rounding, random: V | None, zero: V | None
) -> V:
    """The codes of values that are already divided by their scales. `zero` is the zero point."""
    if isinstance(element, Format):
        return encode(isa, values, element, rounding, random)
    if isinstance(element, Integer):
        return _integer_codes(isa, values, element, rounding, random, zero)
    return _codebook_codes(isa, values.to(F32), element, random)
