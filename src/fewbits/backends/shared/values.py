"""The interface that a back end's language implements, so that shared code can be traced in it.

Running a Python function over `Lanes` records one instruction per operator, so Python's own `for`
and `if` unroll and specialize. Python numbers adapt to the other operand's type. Nothing is
contracted or reordered.
"""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, Self, TypeVar

from fewbits.backends.shared.types import F32, I8, Type
from fewbits.formats.dtypes import DType, Format
from fewbits.formats.rounding import Rounding

V = TypeVar("V", bound="Lanes")


def _operator(symbol: str, swap: bool = False) -> Callable[[V, V | float], V]:
    return lambda self, other: self.binary(symbol, other, swap)


class Lanes(ABC):
    """A scalar, vector or tile whose values are known only at run time. `//` and `%` truncate."""

    type: Type

    @abstractmethod
    def constant(self, number: float, element: Type | None = None) -> Self:
        """`number` in as many lanes as this value has, and by default in its type."""

    @abstractmethod
    def binary(self, symbol: str, other: Self | float, swap: bool) -> Self:
        """Apply one of Python's operators, with `other` on the left if `swap` is set."""

    @abstractmethod
    def choose(self, yes: Self | float, no: Self | float) -> Self:
        """`yes` in the lanes where this mask is set, and `no` in the others."""

    @abstractmethod
    def to(self, element: Type) -> Self:
        """Convert each lane by value. Integers wrap, and floats truncate to integers."""

    @abstractmethod
    def view(self, element: Type) -> Self:
        """The same bits as lanes of another type."""

    @abstractmethod
    def leading_zeros(self) -> Self:
        """The count of leading zero bits in each lane, which must be unsigned and not zero."""

    @abstractmethod
    def sqrt(self) -> Self:
        """The correctly rounded square root."""

    @abstractmethod
    def __abs__(self) -> Self: ...

    @abstractmethod
    def __neg__(self) -> Self: ...

    def __invert__(self) -> Self:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("this value is only known at run time: use select() or when()")

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__ = _operator("-")
    __rsub__ = _operator("-", swap=True)
    __truediv__ = _operator("/")
    __rtruediv__ = _operator("/", swap=True)
    __floordiv__ = _operator("//")
    __mod__ = _operator("%")
    __and__ = __rand__ = _operator("&")
    __or__ = __ror__ = _operator("|")
    __xor__ = __rxor__ = _operator("^")
    __lshift__ = _operator("<<")
    __rlshift__ = _operator("<<", swap=True)
    __rshift__ = _operator(">>")
    __lt__ = _operator("<")
    __le__ = _operator("<=")
    __gt__ = _operator(">")
    __ge__ = _operator(">=")
    eq = _operator("==")
    ne = _operator("!=")


COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


def select(condition: V, yes: V | float, no: V | float) -> V:
    return condition.choose(yes, no)


def absolute(x: V) -> V:
    """`abs(x)`, for the type checker: the builtin's annotation loses the type."""
    return x.__abs__()


def minimum(a: V, b: V | float) -> V:
    """`b if b < a else a` in each lane, so a NaN in `a` passes through, as in `maximum`."""
    return select(a.binary("<", b, True), b, a)


def maximum(a: V, b: V | float) -> V:
    return select(a.binary(">", b, True), b, a)


def by_bits(choices: Sequence[V], indices: V, first_bit: int = 0) -> V:
    """In each lane, the choice that the index's bits from `first_bit` up select."""
    while len(choices) > 1:
        is_set, first_bit = (indices & 1 << first_bit).ne(0), first_bit + 1
        choices = [select(is_set, b, a) for a, b in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]


class Isa(ABC, Generic[V]):
    """An instruction set: the operations for which a processor may have a faster way."""

    @property
    @abstractmethod
    def converts_half(self) -> bool:
        """Whether float16 converts in hardware."""

    @property
    def fuses(self) -> bool:
        """Whether `multiply_add` rounds once."""
        return True

    @abstractmethod
    def multiply_add(self, a: V, b: V | float, c: V | float) -> V:
        """a * b + c, fused wherever the hardware can."""

    def saturate_to_bytes(self, integers: V, byte: Type) -> V:
        """Signed integers, clamped to I8 or U8."""
        low, high = (-128, 127) if byte == I8 else (0, 255)
        return minimum(maximum(integers, low), high).to(byte)

    def look_up(self, table: Sequence[float], indices: V) -> V:
        """Index a table of float32, whose length is a power of two, by U32 lanes within it."""
        words = [indices.constant(int.from_bytes(struct.pack(">f", x))) for x in table]
        return by_bits(words, indices).view(F32)

    def decode(self, codes: V, dtype: DType) -> V | None:
        """Decode to floats of any width, or None if no way is faster than the portable one."""
        return None

    def encode(self, values: V, fmt: Format, rounding: Rounding) -> V | None:
        """Encode to the portable code's very bits, or None if there is no faster way to them."""
        return None
