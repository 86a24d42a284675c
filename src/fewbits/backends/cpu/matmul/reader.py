"""How a weight's codes become the operands of multiplications, in registers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Literal, NamedTuple

from fewbits.arrays.operands import Operand
from fewbits.backends.cpu import bits, primitives
from fewbits.backends.cpu.decode import by_shifting, decode, decode_to_bfloat16
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Value
from fewbits.backends.cpu.primitives import panel_width
from fewbits.backends.shared.decode import fits_half, through_half
from fewbits.backends.shared.types import U16, U32, Type, code_type, float_type, uint
from fewbits.formats.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, Format
from fewbits.formats.packing import K_STEP, Bits, Panels


def in_words(weight: Operand) -> bool:
    """Whether sub-byte codes run along K, so that each lane can take 32 bits of them."""
    return weight.sub_byte and not weight.flipped


def is_microscaled(weight: Operand) -> bool:
    """Whether the scales are short runs along K, which the inner loops apply themselves."""
    return weight.scales is not None and weight.scales.block[-2:] in ((1, 16), (1, 32), (1, 64))


def staged_panels(target: Target, weight: Operand) -> Panels:
    """Whatever can become bfloat16 comes in pairs along K, as the dot instruction takes it."""
    dtype, width = weight.codes.dtype, panel_width(target)
    if in_words(weight):
        return Panels(width, 4, Bits(dtype.bits).codes_per(32) * dtype.bits // 8)
    return Panels(width, 2 if dtype.itemsize == 1 or dtype == BFLOAT16 else 1)


def packed_panels(target: Target, weight: Operand) -> Panels:
    """Codes that are decoded by shifting come four to a 32-bit lane."""
    dtype, panels = weight.codes.dtype, staged_panels(target, weight)
    small = isinstance(dtype, Format) and dtype.bits == 8 and dtype.signed
    shifts = small and primitives.subnormals_are_free(target) and not is_microscaled(weight)
    return panels._replace(group=4) if shifts else panels


class Arithmetic(NamedTuple):
    """What the inner loop multiplies: float32, float64, or pairs of bfloat16."""

    operands: Format

    @property
    def accumulator(self) -> Format:
        return FLOAT64 if self.operands == FLOAT64 else FLOAT32

    @property
    def group(self) -> int:
        """Values of K in one lane."""
        return 2 if self.operands == BFLOAT16 else 1

    @property
    def lane(self) -> Type:
        return U32 if self.operands == BFLOAT16 else float_type(self.operands)

    def convert(self, target: Target, codes: Value, dtype: DType) -> Value:
        if self.operands == BFLOAT16:
            return decode_to_bfloat16(target, codes, dtype).view(U32)
        return decode(target, codes, dtype, self.operands)

    def from_float32(self, values: Value) -> Value:
        """Values that the operands hold exactly, with K across the lanes."""
        if self.operands == BFLOAT16:
            return (values.view(U32) >> 16).to(U16).view(U32)
        return values.to(self.lane)

    def from_steps(self, vectors: Iterator[Value]) -> Iterator[Value]:
        """Likewise, with a vector for each value of K."""
        for vector in vectors:
            if self.operands == BFLOAT16:
                yield vector.view(U32) >> 16 | next(vectors).view(U32) & 0xFFFF0000
            else:
                yield vector.to(self.lane)

    def accumulate(self, target: Target, a: Value, b: Value, sums: Value) -> Value:
        if self.operands == BFLOAT16:
            return primitives.bf16_dot(target, a, b, sums)
        return primitives.multiply_add(target, a, b, sums)


class Reader(NamedTuple):
    """The routes but "exact" and "words" skip the rebiasing, and so fall short by 2^deficit."""

    dtype: DType
    arithmetic: Arithmetic
    group: int  # values of K in one step of a panel
    route: Literal["exact", "half", "shift", "words", "nibbles"] = "exact"
    finite: bool = False
    scale: Format | None = None  # of a microscaled weight
    scales_sums: bool = False  # whether the scale applies to each block's sum, or to each code

    @property
    def scale_size(self) -> int:
        return self.scale.itemsize if self.scale else 0

    @property
    def widened(self) -> Reader:
        """The reader of what this one has decoded."""
        plain = Reader(self.arithmetic.operands, self.arithmetic, self.arithmetic.group)
        if not self.scales_sums:
            return plain
        return plain._replace(finite=self.finite, scale=self.scale, scales_sums=True)

    @property
    def bits(self) -> int:
        """Of a code, as it is stored."""
        return self.dtype.bits if self.route in ("words", "nibbles") else 8 * self.dtype.itemsize

    @property
    def step(self) -> int:
        """Values of K in one turn of an inner loop."""
        return max(K_STEP, self.group)

    @property
    def deficit(self) -> int:
        if self.route in ("exact", "words"):
            return 0
        assert isinstance(self.dtype, Format)
        return (FLOAT16 if self.route == "half" else FLOAT32).bias - self.dtype.bias

    def fastest(self, target: Target, weight: Operand) -> Reader:
        plain, finite = self.arithmetic.operands == FLOAT32, weight.finite
        if self.route == "words":
            shifts = plain and weight.panels and primitives.subnormals_are_free(target)
            route = "nibbles" if shifts and self.bits == 4 else self.route
            return self._replace(route=route, finite=finite)
        if not plain or not isinstance(self.dtype, Format):
            return self
        if finite and self.group == 4:
            return self._replace(route="shift", finite=True)
        if primitives.converts_half(target) and fits_half(self.dtype):
            return self._replace(route="half", finite=finite)
        return self

    def convert(self, target: Target, codes: Value, scales: Value | None = None) -> Value:
        """Codes that have a lane each."""
        if scales is not None:
            values = self._replace(arithmetic=Arithmetic(FLOAT32)).convert(target, codes)
            return self.arithmetic.from_float32(values * scales)
        if self.route in ("exact", "words"):
            return self.arithmetic.convert(target, codes, self.dtype)
        assert isinstance(self.dtype, Format)
        return through_half(codes, self.dtype, self.finite)

    def scales(self, target: Target, address: Value, width: int) -> Value:
        assert self.scale is not None
        codes = address.load(code_type(self.scale)[width])
        return decode(target, codes, self.scale, FLOAT32, self.finite)

    def folded_scales(self, target: Target, address: Value, width: int) -> Value | None:
        """What `read` is to multiply the codes by, if anything."""
        return self.scales(target, address, width) if self.scale and not self.scales_sums else None

    def read(
        self, target: Target, address: Value, width: int, scales: Value | None = None
    ) -> Iterable[Value]:
        """One step of a panel, as vectors of `width` lanes in order of K."""
        if self.route != "words" and scales is None:
            return self._read(target, address, width)
        vectors = self._replace(arithmetic=Arithmetic(FLOAT32))._read(target, address, width)
        return self.arithmetic.from_steps(v if scales is None else v * scales for v in vectors)

    def _read(self, target: Target, address: Value, width: int) -> Iterable[Value]:
        code = code_type(self.dtype)
        if self.route == "words":
            assert isinstance(self.dtype, Format)
            offsets = range(0, self.group * self.bits * width // 8, 4 * width)
            runs = [(address + offset).load(U32[width]) for offset in offsets]
            return bits.decode_words(target, runs, self.dtype)
        if self.route == "nibbles":
            assert isinstance(self.dtype, Format)
            words = address.load(U32[width])
            low, high = (by_shifting(part, self.dtype) for part in (words << 4, words))
            return chain.from_iterable(zip(low, high, strict=True))
        if self.group == self.arithmetic.group:
            return [self.convert(target, address.load(code[width * self.group]))]
        words = address.load(uint(code.bits * self.group)[width])
        if self.route == "shift":
            assert isinstance(self.dtype, Format)
            return by_shifting(words, self.dtype)
        return [self.convert(target, (words >> code.bits * i).to(code)) for i in range(self.group)]
