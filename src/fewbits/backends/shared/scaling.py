"""Casts with scales, and the choice of a scale. The same bits follow on every back end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple

from fewbits.arrays.operands import GridTypes
from fewbits.backends.shared.decode import decode, integers
from fewbits.backends.shared.elements import codes_of
from fewbits.backends.shared.encode import encode
from fewbits.backends.shared.types import U8
from fewbits.backends.shared.values import Isa, V, absolute, maximum, minimum, select
from fewbits.formats import dtypes
from fewbits.formats.dtypes import E8M0, FLOAT64, DType, Format, Integer
from fewbits.formats.elements import as_format, headroom
from fewbits.formats.rounding import Rounding
from fewbits.formats.schemes import Role, ScaleRule
from fewbits.plan.calls import Cast


class Affine(NamedTuple, Generic[V]):
    """What a block's codes mean, in float32: `(code - zero_point) * scale + offset`."""

    scale: V
    zero_point: V | None = None
    offset: V | None = None

    @staticmethod
    def of(entries: Mapping[Role, V]) -> Affine[V]:
        """From the decoded entries of an array's grids."""
        scale, offset = entries["scale"], entries.get("offset")
        if "super_scale" in entries:
            scale *= entries["super_scale"]
        if offset is not None and "super_offset" in entries:
            offset *= entries["super_offset"]
        return Affine(scale, entries.get("zero_point"), offset)

    def values(self, codes: V) -> V:
        scaled = (codes if self.zero_point is None else codes - self.zero_point) * self.scale
        return scaled if self.offset is None else scaled + self.offset


class Conversion(NamedTuple):
    """The part of a `Cast` that its arithmetic depends on."""

    source: DType
    out: DType
    rounding: Rounding
    grids: GridTypes
    divide: bool
    via: Format | None
    store: Rounding | None
    fits: bool  # whether no quotient can overflow

    @staticmethod
    def of(call: Cast, fits: bool = False) -> Conversion:
        formats = call.source.dtype, call.out.dtype, call.rounding
        grids = call.scales.types if call.scales else ()
        return Conversion(*formats, grids, call.divide, call.via, call.store, fits)

    @property
    def inverts(self) -> bool:
        """Whether to divide by multiplying by the reciprocal, which is exact for an e8m0 scale."""
        return self.divide and self.grids == (("scale", E8M0),)


def _quantized(isa: Isa[V], how: Conversion, values: V, affine: Affine[V], random: V | None) -> V:
    work, real = dtypes.working_format(how.source), values.type[1]
    shifted = values if affine.offset is None else values - affine.offset.to(real)
    scaled = shifted * affine.scale.to(real) if how.inverts else shifted / affine.scale.to(real)
    if how.rounding.saturation != "all" and not how.fits:
        # A quotient that overflows is still a finite overflow, to be saturated.
        clamped = maximum(minimum(scaled, work.max), -work.max)
        scaled = select(absolute(values) > work.max, values, clamped)
    return codes_of(isa, scaled, how.out, how.rounding, random, affine.zero_point)


def convert(
    isa: Isa[V],
    how: Conversion,
    codes: V,
    affine: Affine[V] | None,
    random: V | None,
    watch: Callable[[V, DType], None] = lambda *_: None,
) -> V:
    """Decode, scale and encode. `watch` sees the values whose NaN a format may be about to lose.

    In quantizing there are none: a NaN that the codes cannot hold is in the scale.
    """
    source, rounding = how.source, how.rounding
    stays_integer = isinstance(how.out, Integer) or not dtypes.holds(FLOAT64, source)
    if isinstance(source, Integer) and stays_integer and not how.grids:
        values = integers(codes, source)
    else:
        values = decode(isa, codes, source, dtypes.working_format(source))
    if affine and how.divide:
        return _quantized(isa, how, values, affine, random)
    values = affine.values(values) if affine else values
    if how.via and how.store:
        watch(values, how.via)
        codes = encode(isa, values, how.via, rounding, random)
        values = decode(isa, codes, how.via, dtypes.working_format(how.via))
        rounding = how.store
    watch(values, how.out)
    return encode(isa, values, how.out, rounding, random)


def power_of_two(absmax: V, work: Format, codes: DType, rule: ScaleRule) -> V:
    """The e8m0 scale of each block, given the bits of its absmax in `work`.

    Each rule adds a constant to the mantissa, which carries into the exponent where it rounds up.
    """
    element = as_format(codes)
    one, places = 1 << work.mantissa_bits, work.mantissa_bits - element.mantissa_bits
    carry = {
        "floor": 0,
        "ceil": one - 1,
        "rceil": one - 1 - (dtypes.max_code(element) << places) % one,
        "even": 1 << places - 1,
    }[rule]
    exponent = ((absmax + carry) >> work.mantissa_bits) - work.bias
    code = maximum(exponent + (127 - element.max_exponent), 0)
    return select(absmax.eq(0), 127, minimum(code, 254 - headroom(codes))).to(U8)


def fitted(
    isa: Isa[V], absmax: V, top: V, limits: tuple[V | float, V | float, V | float], fmt: Format
) -> V:
    """The scale `absmax / top` of each block, encoded. `absmax` is given as bits.

    `limits` are the lowest and the highest scale, and that of a block of zeros.
    """
    lowest, highest, blank = limits
    scale = minimum(maximum(absmax.view(top.type[1]) / top, lowest), highest)
    return encode(isa, select(absmax.eq(0), blank, scale), fmt, Rounding("nearest", "none"))
