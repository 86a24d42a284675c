"""Casts with scales, and the choice of a scale. The same bits follow on every back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fewbits.backends.shared.decode import decode, integers
from fewbits.backends.shared.encode import encode
from fewbits.backends.shared.types import U8, float_type
from fewbits.backends.shared.values import Isa, V, absolute, maximum, minimum, select
from fewbits.formats.dtypes import (
    E8M0,
    FLOAT64,
    DType,
    Format,
    Integer,
    holds,
    max_code,
    working_format,
)
from fewbits.formats.rounding import Rounding
from fewbits.formats.schemes import ScaleRule
from fewbits.plan.calls import Cast


class Conversion(NamedTuple):
    """The part of a `Cast` that its arithmetic depends on."""

    source: DType
    out: DType
    rounding: Rounding
    scale: Format | None
    divide: bool
    via: Format | None
    store: Rounding | None
    fits: bool  # whether no quotient can overflow

    @staticmethod
    def of(call: Cast, fits: bool = False) -> Conversion:
        formats = call.source.dtype, call.out.dtype, call.rounding
        scale = call.scales.format if call.scales else None
        return Conversion(*formats, scale, call.divide, call.via, call.store, fits)

    @property
    def inverts(self) -> bool:
        """Multiplying by the reciprocal of a power of two is dividing by it."""
        return self.divide and self.scale == E8M0


def convert(
    isa: Isa[V],
    how: Conversion,
    codes: V,
    factors: V | None,
    random: V | None,
    watch: Callable[[V, DType], None] = lambda *_: None,
) -> V:
    """From codes to codes. `watch` sees any values whose NaN a format is about to lose."""
    source, work, rounding = how.source, working_format(how.source), how.rounding
    stays_integer = isinstance(how.out, Integer) or not holds(FLOAT64, source)
    if isinstance(source, Integer) and stays_integer and not how.scale:
        values = integers(codes, source)
    else:
        values = decode(isa, codes, source, work)
    if factors is not None:
        factors = factors.to(float_type(work))
        scaled = values / factors if how.divide and not how.inverts else values * factors
        if how.divide and rounding.saturation != "all" and not how.fits:
            # A quotient that overflows is still a finite overflow, to be saturated.
            clamped = maximum(minimum(scaled, work.max), -work.max)
            scaled = select(absolute(values) > work.max, values, clamped)
        values = scaled
    if how.via and how.store:
        watch(values, how.via)
        codes = encode(isa, values, how.via, rounding, random)
        values, rounding = decode(isa, codes, how.via, working_format(how.via)), how.store
    if not how.divide:  # otherwise a NaN that the codes cannot hold is in the scale
        watch(values, how.out)
    return encode(isa, values, how.out, rounding, random)


def power_of_two(peaks: V, work: Format, element: Format, rule: ScaleRule) -> V:
    """e8m0 codes for the bits of peaks. Each rule is a significand where the exponent steps up."""
    one, places = 1 << work.mantissa_bits, work.mantissa_bits - element.mantissa_bits
    carry = {
        "floor": 0,
        "ceil": one - 1,
        "rceil": one - 1 - (max_code(element) << places) % one,
        "even": 1 << places - 1,
    }[rule]
    exponent = ((peaks + carry) >> work.mantissa_bits) - work.bias
    code = maximum(minimum(exponent, 127) + (127 - element.max_exponent), 0)
    return select(peaks.eq(0), 127, code).to(U8)


def fitted(isa: Isa[V], peaks: V, top: V, lowest: V | float, highest: V | float, fmt: Format) -> V:
    """The codes of the scales that a `Fit` gives for the bits of peaks."""
    scale = minimum(maximum(peaks.view(top.type[1]) / top, lowest), highest)
    return encode(isa, select(peaks.eq(0), 1.0, scale), fmt, Rounding("nearest", "none"))
