"""Number formats as data. Every limit, mask and table elsewhere derives from these records."""

from __future__ import annotations

import math
import operator
import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeAlias, TypeGuard, get_args

import ml_dtypes
import numpy as np

Specials: TypeAlias = Literal["ieee", "fn", "fnuz", "none"]


@dataclass(frozen=True, init=False, repr=False)
class Format:
    """A binary floating-point format, no wider than float64 in range or precision.

    A code has a sign bit, an exponent field and a mantissa. With 4 and 3 bits, as in e4m3fn:

        s eeee mmm    value = (-1)^s * 1.mmm * 2^(eeee - bias)
        s 0000 mmm    value = (-1)^s * 0.mmm * 2^(1 - bias), for zero and the subnormals

        specials    infinity      NaN
        "ieee"      s 1111 000    s 1111 mmm, for any other mmm
        "fn"        none          s 1111 111
        "fnuz"      none          1 0000 000, in place of negative zero
        "none"      none          none

    Args:
        exponent_bits: 1 to 11.
        mantissa_bits: 0 to 52, not counting the implicit bit.
        bias: by default `2**(exponent_bits - 1) - 1`, and one more for "fnuz".
        specials: which codes stand for infinity and NaN, as drawn above.
        signed: whether there is a sign bit. Negative values round to NaN without one.
        subnormals: whether the lowest exponent holds zero and the subnormals. Without them the
            format has no zero, as in e8m0.

    >>> Format(4, 3, specials="fn").name, Format(3, 4, specials="none").max
    ('float8_e4m3fn', 31.0)
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials
    signed: bool
    subnormals: bool

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        *,
        bias: int | None = None,
        specials: Specials = "ieee",
        signed: bool = True,
        subnormals: bool = True,
    ) -> None:
        exponent_bits = _integer_in("exponent_bits", exponent_bits, 1, 11)
        if bias is None:
            bias = 2 ** (exponent_bits - 1) - (0 if specials == "fnuz" else 1)
        self.__dict__.update(
            exponent_bits=exponent_bits,
            mantissa_bits=_integer_in("mantissa_bits", mantissa_bits, 0, 52),
            bias=_integer_in("bias", bias, -1022, 1023),
            specials=specials,
            signed=bool(signed),
            subnormals=bool(subnormals),
        )
        if problem := self._problem():
            raise ValueError(f"Format({exponent_bits}, {mantissa_bits}): {problem}.")

    def _problem(self) -> str | None:
        if self.specials not in get_args(Specials):
            return f"specials is {self.specials!r}, but must be 'ieee', 'fn', 'fnuz' or 'none'"
        if self.specials == "ieee" and self.mantissa_bits == 0:
            return "'ieee' needs a mantissa bit to tell NaN from infinity; try specials='fn'"
        if not self.signed and self.specials not in ("ieee", "fn"):
            return "an unsigned format needs a NaN for negative values; try specials='fn'"
        if not self.subnormals and (self.signed or self.mantissa_bits):
            return "only unsigned powers of two, like e8m0, can do without subnormals"
        if self.max_exponent < self.min_exponent:
            return "no exponent is left for normal numbers; try specials='none'"
        if self.min_exponent < -1022 or self.max_exponent > 1023:
            return f"with bias {self.bias} its range is outside float64's; use fewer exponents"
        return None

    @property
    def name(self) -> str:
        """NumPy's or ml_dtypes' name for the format, or else its constructor call."""
        return _NAMES.get(self) or (
            f"Format({self.exponent_bits}, {self.mantissa_bits}, bias={self.bias}, "
            f"specials={self.specials!r}, signed={self.signed}, subnormals={self.subnormals})"
        )

    def __repr__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        """The width of a code, sign included."""
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def itemsize(self) -> int:
        """Bytes per value in a plain array, where 4- and 6-bit codes take a byte each."""
        return -(-self.bits // 8)

    @property
    def has_infinity(self) -> bool:
        return self.specials == "ieee"

    @property
    def has_nan(self) -> bool:
        return self.specials != "none"

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal number."""
        return self.subnormals - self.bias

    @property
    def max_exponent(self) -> int:
        """The exponent of the largest finite number."""
        return (max_code(self) >> self.mantissa_bits) - self.bias

    @property
    def max(self) -> float:
        """The largest finite number."""
        one = 1 << self.mantissa_bits
        return math.ldexp(one + max_code(self) % one, self.max_exponent - self.mantissa_bits)

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1.0, self.min_exponent)

    @property
    def smallest_subnormal(self) -> float:
        """The smallest positive number."""
        return math.ldexp(1.0, self.min_exponent - self.mantissa_bits)


def is_integer(value: object) -> TypeGuard[int]:
    """Whether `value` is one integer. `__index__` alone does not tell: every array has it."""
    try:
        operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        return False
    return not getattr(value, "ndim", 0)


def _integer_in(name: str, value: int, low: int, high: int) -> int:
    if not is_integer(value):
        raise TypeError(f"Format: {name} is {value!r}, but must be an integer.")
    if not low <= value <= high:
        raise ValueError(f"Format: {name} is {value}, but must be from {low} to {high}.")
    return operator.index(value)


def sign_bit(fmt: Format) -> int:
    """The mask of the sign bit, which is also one past the largest magnitude's code."""
    return 1 << (fmt.exponent_bits + fmt.mantissa_bits)


def max_code(fmt: Format) -> int:
    """The largest finite number's code. The next code up is what overflow gives: inf or NaN."""
    reserved = {"ieee": 1 << fmt.mantissa_bits, "fn": 1, "fnuz": 0, "none": 0}[fmt.specials]
    return sign_bit(fmt) - 1 - reserved


def nan_code(fmt: Format) -> int:
    """The code that NaN is stored as: a quiet NaN, or the positive maximum if `fmt` has no NaN."""
    quiet = 1 << (fmt.mantissa_bits - 1) if fmt.has_infinity else 0
    return max_code(fmt) + fmt.has_nan + quiet


@dataclass(frozen=True, repr=False)
class Integer:
    """An integer type. bool is the unsigned one with one bit."""

    bits: int
    signed: bool

    @staticmethod
    def as_wide_as(dtype: DType) -> Integer:
        """The unsigned type of `dtype`'s size, in which its codes can be moved undecoded."""
        return Integer(8 * dtype.itemsize, signed=False)

    @property
    def name(self) -> str:
        return "bool" if self.bits == 1 else f"{'' if self.signed else 'u'}int{self.bits}"

    def __repr__(self) -> str:
        return self.name

    @property
    def itemsize(self) -> int:
        return -(-self.bits // 8)

    @property
    def min(self) -> int:
        return -(1 << (self.bits - 1)) if self.signed else 0

    @property
    def max(self) -> int:
        return (1 << (self.bits - self.signed)) - 1


DType: TypeAlias = Format | Integer

FLOAT64 = Format(11, 52)
FLOAT32 = Format(8, 23)
FLOAT16 = Format(5, 10)
BFLOAT16 = Format(8, 7)
E4M3FN = Format(4, 3, specials="fn")
E2M1 = Format(2, 1, specials="none")
E8M0 = Format(8, 0, specials="fn", signed=False, subnormals=False)
BOOL = Integer(1, signed=False)
UINT8 = Integer(8, signed=False)

FLOATS = {
    "float64": FLOAT64,
    "float32": FLOAT32,
    "bfloat16": BFLOAT16,
    "float16": FLOAT16,
    "float8_e4m3fn": E4M3FN,
    "float8_e5m2": Format(5, 2),
    "float8_e4m3": Format(4, 3),
    "float8_e3m4": Format(3, 4),
    "float8_e4m3fnuz": Format(4, 3, specials="fnuz"),
    "float8_e5m2fnuz": Format(5, 2, specials="fnuz"),
    "float8_e4m3b11fnuz": Format(4, 3, bias=11, specials="fnuz"),
    "float8_e5m3fnu": Format(5, 3, specials="fn", signed=False),
    "float8_e8m0fnu": E8M0,
    "float6_e2m3fn": Format(2, 3, specials="none"),
    "float6_e3m2fn": Format(3, 2, specials="none"),
    "float4_e2m1fn": E2M1,
}
_NAMES = {fmt: name for name, fmt in FLOATS.items()}
_INTEGERS = [BOOL, *(Integer(bits, signed) for bits in (8, 16, 32, 64) for signed in (True, False))]
_ALIASES = {
    **{name.partition("_")[2]: name for name in FLOATS if "_" in name},
    **{f"{short}{bits}": f"float{bits}" for short in ("fp", "f") for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "half": "float16",
    "double": "float64",
    "e8m0": "float8_e8m0fnu",
    "e2m3": "float6_e2m3fn",
    "e3m2": "float6_e3m2fn",
    "e2m1": "float4_e2m1fn",
}
_BY_NAME: dict[str, DType] = {
    **FLOATS,
    **{alias: FLOATS[name] for alias, name in _ALIASES.items()},
    **{integer.name: integer for integer in _INTEGERS},
}


def _not_a_dtype(name: str) -> str:
    if scheme := re.fullmatch(r"(?:mx|nv)?fp([468])(?:-tensor|-block)?", name.lower()):
        formats = {"8": "'e4m3fn' or 'e5m2'", "6": "'e2m3' or 'e3m2'", "4": "'e2m1'"}[scheme[1]]
        return (
            f"{name!r} is not a dtype. Schemes, such as 'fp8' and 'mxfp4', have scales as well as "
            f"codes, and are for quantize. For plain values of {scheme[1]} bits, use {formats}."
        )
    return (
        f"unknown dtype {name!r}. Use one of {', '.join(FLOATS)}, a short name such as 'bf16' or "
        "'e4m3fn', or an integer type such as 'int8'."
    )


def resolve(operation: str, dtype: object) -> DType:
    """The record for a name, a NumPy, ml_dtypes, JAX or torch dtype, or a record."""
    if isinstance(dtype, Format | Integer):
        return dtype
    if isinstance(dtype, str):
        if dtype.lower() not in _BY_NAME:
            raise ValueError(f"{operation}: {_not_a_dtype(dtype)}")
        return _BY_NAME[dtype.lower()]
    name = None
    if type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
    elif isinstance(dtype, np.dtype | type):
        name = np.dtype(dtype).name
    if name not in _BY_NAME:
        raise TypeError(
            f"{operation}: {dtype!r} is not a supported dtype. It needs a real float or integer "
            "type, given as a name, a NumPy, ml_dtypes or torch dtype, or a Format."
        )
    return _BY_NAME[name]


def in_numpy(dtype: DType) -> bool:
    """Whether NumPy or the installed ml_dtypes can store `dtype`."""
    return hasattr(ml_dtypes, dtype.name) or hasattr(np, dtype.name)


@cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    return np.dtype(dtype.name)


@cache
def holds(wide: Format, narrow: DType) -> bool:
    """Whether every finite value of `narrow` is a value of `wide`."""
    if isinstance(narrow, Integer):
        return narrow.bits - narrow.signed <= wide.mantissa_bits + 1
    in_range = wide.smallest_subnormal <= narrow.smallest_subnormal and narrow.max <= wide.max
    return in_range and wide.mantissa_bits >= narrow.mantissa_bits


def working_format(*dtypes: DType) -> Format:
    """float32 if it holds all of `dtypes`, else float64."""
    return FLOAT32 if all(holds(FLOAT32, dtype) for dtype in dtypes) else FLOAT64
