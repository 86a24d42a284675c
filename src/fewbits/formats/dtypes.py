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
from numpy.typing import NDArray

from fewbits.formats import spelling
from fewbits.formats.codebooks import Codebook

Specials: TypeAlias = Literal["ieee", "fn", "fnuz", "p3109", "none"]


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
        "p3109"     s 1111 111    1 0000 000; without a sign bit, the top two codes in that order
        "none"      none          none

    Args:
        exponent_bits: 1 to 11.
        mantissa_bits: 0 to 52, not counting the implicit bit.
        bias: by default `2**(exponent_bits - 1) - 1`, and one more for "fnuz" and "p3109".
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
            bias = 2 ** (exponent_bits - 1) - (0 if specials in ("fnuz", "p3109") else 1)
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

    @staticmethod
    def named(name: str) -> Format:
        """The format that has this name, in any letter case.

        That is a name of NumPy's or ml_dtypes' ("float8_e4m3fn", "e4m3fn", "bf16"), another in
        their pattern ("e2m5", "e3m4fn"), one of IEEE P3109's ("binary8p4se"), or a constructor
        call as `name` writes it.

        >>> p = Format.named("binary4p2se")
        >>> p.max, p.values[:9].tolist()
        (2.0, [0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, inf, nan])
        """
        if not isinstance(name, str):
            raise TypeError(f"Format.named: got {type(name).__name__}, but needs a name.")
        found = resolve("Format.named", name)
        if not isinstance(found, Format):
            raise ValueError(f"Format.named: {name!r} is an integer type, but a Format is a float.")
        return found

    def _problem(self) -> str | None:
        if self.specials not in get_args(Specials):
            kinds = "'ieee', 'fn', 'fnuz', 'p3109' or 'none'"
            return f"specials is {self.specials!r}, but must be {kinds}"
        if self.specials == "ieee" and self.mantissa_bits == 0:
            return "'ieee' needs a mantissa bit to tell NaN from infinity; try specials='fn'"
        if not self.signed and self.specials not in ("ieee", "fn", "p3109"):
            return "an unsigned format needs a NaN for negative values; try specials='fn'"
        if not self.subnormals and (self.signed or self.mantissa_bits or self.has_infinity):
            return "only unsigned powers of two, like e8m0, can do without subnormals"
        if self.max_exponent < self.min_exponent:
            return "no exponent is left for normal numbers; try specials='none'"
        if self.min_exponent < -1022 or self.max_exponent > 1023:
            return f"with bias {self.bias} its range is outside float64's; use fewer exponents"
        return None

    @property
    def name(self) -> str:
        """NumPy's, ml_dtypes' or IEEE P3109's name for the format, or else its constructor call."""
        return (
            _NAMES.get(self)
            or _p3109_name(self)
            or (
                f"Format({self.exponent_bits}, {self.mantissa_bits}, bias={self.bias}, "
                f"specials={self.specials!r}, signed={self.signed}, subnormals={self.subnormals})"
            )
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
        return self.specials in ("ieee", "p3109")

    @property
    def has_negative_zero(self) -> bool:
        """False if there is no sign bit, or if that code stands for NaN."""
        return self.signed and self.specials not in ("fnuz", "p3109")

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
    def min(self) -> float:
        """The lowest finite number."""
        return -self.max if self.signed else 0.0 if self.subnormals else self.smallest_normal

    @property
    def eps(self) -> float:
        """The gap between neighbouring normal numbers, relative to the power of two below them."""
        return math.ldexp(1.0, -self.mantissa_bits)

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1.0, self.min_exponent)

    @property
    def smallest_subnormal(self) -> float:
        """The smallest positive number."""
        return math.ldexp(1.0, self.min_exponent - self.mantissa_bits)

    @property
    def values(self) -> NDArray[np.float64]:
        """Each code's value, for a format of up to 16 bits."""
        if self.bits > 16:
            raise ValueError(f"Format: {self} has {self.bits} bits, but values lists up to 16.")
        return np.array([_value_of(code, self) for code in range(1 << self.bits)])


def _value_of(code: int, fmt: Format) -> float:
    negative, magnitude = divmod(code, sign_bit(fmt))
    if negative and not magnitude and not fmt.has_negative_zero:
        return math.nan
    if magnitude > max_code(fmt):
        is_infinite = fmt.has_infinity and magnitude == max_code(fmt) + 1
        return (-math.inf if negative else math.inf) if is_infinite else math.nan
    exponent = max(magnitude >> fmt.mantissa_bits, fmt.subnormals)
    significand = magnitude - ((exponent - 1) << fmt.mantissa_bits)
    size = math.ldexp(significand, exponent - fmt.bias - fmt.mantissa_bits)
    return -size if negative else size


def _p3109(bits: int, precision: int, signed: bool, extended: bool) -> Format:
    """P3109's format of that width, whose `precision` counts the implicit bit."""
    specials: Specials = "p3109" if extended else "fnuz" if signed else "fn"
    exponent_bits = _integer_in("exponent_bits", bits - precision + (not signed), 1, 11)
    bias = 2 ** (exponent_bits - 1)
    return Format(exponent_bits, precision - 1, bias=bias, specials=specials, signed=signed)


def _p3109_name(fmt: Format) -> str | None:
    kinds = ("p3109", "fnuz" if fmt.signed else "fn")
    if fmt.specials not in kinds or not fmt.subnormals or fmt.bias != 2 ** (fmt.exponent_bits - 1):
        return None
    sign, domain = "s" if fmt.signed else "u", "e" if fmt.has_infinity else "f"
    return f"binary{fmt.bits}p{fmt.mantissa_bits + 1}{sign}{domain}"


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
    reserved = {"ieee": 1 << fmt.mantissa_bits, "fn": 1, "p3109": 1 if fmt.signed else 2}
    return sign_bit(fmt) - 1 - reserved.get(fmt.specials, 0)


def has_nan_for_zero(fmt: Format) -> bool:
    """Whether NaN has the code that would otherwise be negative zero."""
    return fmt.signed and not fmt.has_negative_zero


def nan_code(fmt: Format) -> int:
    """The code that NaN is stored as: a quiet NaN, or the positive maximum if `fmt` has no NaN."""
    quiet = 1 << (fmt.mantissa_bits - 1) if fmt.specials == "ieee" else fmt.has_infinity
    return max_code(fmt) + fmt.has_nan + quiet


@dataclass(frozen=True, repr=False)
class Integer:
    """An integer type. bool is the unsigned one with one bit."""

    bits: int
    signed: bool
    unit: float = 1  # the value of code 1, which only OCP's fixed-point INT8 changes
    low_bit: int = 0  # where the code starts, if it shares its byte with another

    @staticmethod
    def as_wide_as(dtype: DType) -> Integer:
        """The unsigned type of `dtype`'s size, in which its codes can be moved undecoded."""
        return Integer(8 * dtype.itemsize, signed=False)

    @property
    def name(self) -> str:
        prefix = "ocp_" if self.unit != 1 else "" if self.signed else "u"
        return "bool" if self.bits == 1 else f"{prefix}int{self.bits}"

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

    @property
    def has_nan(self) -> bool:
        return False

    @property
    def values(self) -> NDArray[np.float64]:
        """Each code's value. Signed codes are two's complement."""
        codes = np.arange(1 << self.bits, dtype=np.float64)
        return np.where(codes > self.max, codes - codes.size, codes) * self.unit


DType: TypeAlias = Format | Integer | Codebook

FLOAT64 = Format(11, 52)
FLOAT32 = Format(8, 23)
FLOAT16 = Format(5, 10)
BFLOAT16 = Format(8, 7)
E4M3FN = Format(4, 3, specials="fn")
E2M1 = Format(2, 1, specials="none")
E8M0 = Format(8, 0, specials="fn", signed=False, subnormals=False)
BOOL = Integer(1, signed=False)
INT8, UINT8 = Integer(8, signed=True), Integer(8, signed=False)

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
_BY_NAME: dict[str, Format | Integer] = {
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
        f"unknown dtype {spelling.shown(name)}. Use one of {', '.join(FLOATS)}, a short name such "
        "as 'bf16' or 'e4m3fn', one of P3109's such as 'binary8p4se', or an integer type such as "
        "'int8'. Integers of fewer bits, and codebooks, are for quantize."
    )


def _by_pattern(name: str) -> Format | None:
    """The format of a name that spells out its fields, or None if it is not such a name."""
    if found := re.fullmatch(r"(?:binary|p3109_k)(\d\d?)p(\d\d?)([su]?)([ef]?)", name.lower()):
        return _p3109(int(found[1]), int(found[2]), found[3] != "u", found[4] != "f")
    if found := re.fullmatch(r"e(\d\d?)m(\d\d?)(fn|fnuz|)", name.lower()):
        exponent, mantissa, suffix = int(found[1]), int(found[2]), found[3]
        has_no_nan = suffix == "fn" and exponent + mantissa < 7  # as in ml_dtypes' fp6 and fp4
        specials: Any = "none" if has_no_nan else suffix or "ieee"
        return Format(exponent, mantissa, specials=specials)
    called: Format | None = spelling.evaluate(name, Format)
    return called


def resolve(operation: str, dtype: object) -> Format | Integer:
    """The record for a name, a NumPy, ml_dtypes, JAX or torch dtype, or a record."""
    if isinstance(dtype, Format) or (isinstance(dtype, Integer) and dtype in _INTEGERS):
        return dtype
    if isinstance(dtype, str):
        try:
            found = _BY_NAME.get(dtype.lower()) or _by_pattern(dtype)
        except ValueError as error:
            raise ValueError(
                f"{operation}: {spelling.shown(dtype)} is no format. {error}"
            ) from None
        if found is None:
            raise ValueError(f"{operation}: {_not_a_dtype(dtype)}")
        return found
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
    if not isinstance(dtype, Format):
        return dtype in _INTEGERS
    return hasattr(ml_dtypes, dtype.name) or hasattr(np, dtype.name)


@cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    """NumPy's type for `dtype` or, if it has none, for its codes."""
    return np.dtype(dtype.name if in_numpy(dtype) else f"u{dtype.itemsize}")


@cache
def holds(wide: Format, narrow: DType) -> bool:
    """Whether every finite value of `narrow` is a value of `wide`."""
    if isinstance(narrow, Integer):
        return narrow.bits - narrow.signed <= wide.mantissa_bits + 1
    if isinstance(narrow, Codebook):
        sizes = abs(narrow.values)
        exponents = np.maximum(np.frexp(sizes)[1] - 1, wide.min_exponent)
        steps = np.ldexp(sizes, wide.mantissa_bits - exponents)
        return bool(sizes.max() <= wide.max and (steps == np.floor(steps)).all())
    in_range = wide.smallest_subnormal <= narrow.smallest_subnormal and narrow.max <= wide.max
    return in_range and wide.mantissa_bits >= narrow.mantissa_bits


def working_format(*dtypes: DType) -> Format:
    """float32 if it holds all of `dtypes`, else float64."""
    return FLOAT32 if all(holds(FLOAT32, dtype) for dtype in dtypes) else FLOAT64
