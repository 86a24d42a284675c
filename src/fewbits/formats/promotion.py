"""Type promotion: a result's dtype, derived from the format records and not from ml_dtypes."""

from __future__ import annotations

from functools import cache

from fewbits.formats.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    DType,
    Format,
    Integer,
    has_nan_for_zero,
    holds,
)

INT32, INT64, UINT64 = Integer(32, True), Integer(64, True), Integer(64, False)


def _contains(wide: Format, narrow: Format) -> bool:
    """Whether `wide` has every value of `narrow`, its sign, zeros, infinity and NaN included."""
    if has_nan_for_zero(wide) and not has_nan_for_zero(narrow):
        return False
    traits = ("signed", "subnormals", "has_infinity", "has_nan")
    return holds(wide, narrow) and all(getattr(wide, t) >= getattr(narrow, t) for t in traits)


def as_float(dtype: DType, beside_half: bool = False) -> Format:
    """The float that an integer type promotes to. `beside_half`: another operand is float16."""
    if isinstance(dtype, Format):
        return dtype
    if dtype.bits == 8:
        return FLOAT16 if beside_half else BFLOAT16
    return FLOAT32 if dtype.bits <= 16 else FLOAT64


@cache
def promote(*dtypes: DType) -> DType:
    """The smallest type that holds all `dtypes`. Ties go to one of them, or else to bfloat16."""
    numbers = [dtype for dtype in dtypes if dtype != BOOL] or [BOOL]
    integers = [dtype for dtype in numbers if isinstance(dtype, Integer)]
    if len(integers) == len(numbers):
        low, high = min(i.min for i in integers), max(i.max for i in integers)
        wider = [*integers, *(Integer(bits, signed=True) for bits in (16, 32, 64))]
        return next((i for i in wider if i.min <= low and high <= i.max), FLOAT64)
    floats = [as_float(dtype, FLOAT16 in numbers) for dtype in numbers]
    fitting = (fmt for fmt in (*floats, *FLOATS.values()) if all(_contains(fmt, f) for f in floats))
    return min(fitting, key=lambda fmt: fmt.bits)


def of_sum(dtype: DType) -> DType:
    """The result type of a sum or a product of many values of `dtype`."""
    if isinstance(dtype, Integer):
        return INT64 if dtype.signed or dtype == BOOL else UINT64
    return BFLOAT16 if dtype.bits <= 8 else dtype


def matmul_result(*plain: DType) -> Format:
    """The result type of a matmul whose unscaled operands have these types."""
    wide = [dtype for dtype in plain if dtype.bits >= 16]
    fits = (fmt for fmt in (BFLOAT16, FLOAT16, FLOAT32) if all(holds(fmt, d) for d in wide))
    return next(fits, FLOAT64)
