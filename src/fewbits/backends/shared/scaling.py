"""Casts with scales, and the choice of a scale. The same bits follow on every back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fewbits.backends.shared.decode import decode, integers
from fewbits.backends.shared.encode import encode
from fewbits.backends.shared.types import U8, float_type
from fewbits.backends.shared.values import Isa, V, absolute, maximum, minimum, select
from fewbits.formats import dtypes
from fewbits.formats.dtypes import E8M0, FLOAT64, DType, Format, Integer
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
        """Whether to divide by multiplying by the reciprocal, which is exact for an e8m0 scale."""
        return self.divide and self.scale == E8M0


def convert(
    isa: Isa[V],
    how: Conversion,
    codes: V,
    factors: V | None,
    random: V | None,
    watch: Callable[[V, DType], None] = lambda *_: None,
) -> V:
    """Decode, scale and encode. `watch` sees the values whose NaN a format may be about to lose."""
    source, rounding = how.source, how.rounding
    work = dtypes.working_format(source)
    stays_integer = isinstance(how.out, Integer) or not dtypes.holds(FLOAT64, source)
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
        values = decode(isa, codes, how.via, dtypes.working_format(how.via))
        rounding = how.store
    if not how.divide:  # in quantizing, a NaN that the codes cannot hold is in the scale
        watch(values, how.out)
    return encode(isa, values, how.out, rounding, random)


def power_of_two(absmax: V, work: Format, element: Format, rule: ScaleRule) -> V:
    """The e8m0 scale of each block, given the bits of its absmax in `work`.

    Each rule adds a constant to the mantissa, which carries into the exponent where it rounds up.
    """
    one, places = 1 << work.mantissa_bits, work.mantissa_bits - element.mantissa_bits
    carry = {
        "floor": 0,
        "ceil": one - 1,
        "rceil": one - 1 - (dtypes.max_code(element) << places) % one,
        "even": 1 << places - 1,
    }[rule]
    exponent = ((absmax + carry) >> work.mantissa_bits) - work.bias
    code = maximum(minimum(exponent, 127) + (127 - element.max_exponent), 0)
    return select(absmax.eq(0), 127, code).to(U8)


def fitted(isa: Isa[V], absmax: V, top: V, lowest: V | float, highest: V | float, fmt: Format) -> V:
    """The scale `absmax / top` of each block, clamped and encoded. `absmax` is given as bits."""
    scale = minimum(maximum(absmax.view(top.type[1]) / top, lowest), highest)
    return encode(isa, select(absmax.eq(0), 1.0, scale), fmt, Rounding("nearest", "none"))
