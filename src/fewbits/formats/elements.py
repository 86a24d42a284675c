"""A scheme's element, be it a float, an integer or a codebook, seen as a table of values."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from fewbits.formats import spelling
from fewbits.formats.codebooks import CODEBOOKS, Codebook
from fewbits.formats.dtypes import INT8, UINT8, DType, Format, Integer, in_numpy, resolve

# The element of OCP's MXINT8: two's complement, with six bits after the point.
OCP_INT8 = Integer(8, signed=True, unit=2.0**-6)
_INTEGERS = [OCP_INT8, *(Integer(bits, signed) for bits in range(2, 9) for signed in (True, False))]
_BY_NAME: dict[str, DType] = {**{x.name: x for x in _INTEGERS}, **CODEBOOKS}


def resolve_element(operation: str, element: object) -> DType:
    """`resolve`, for all that may be codes: narrow integers and codebooks too."""
    if isinstance(element, Codebook | Integer):
        return element
    if isinstance(element, str):
        found: DType | None = _BY_NAME.get(element.lower()) or spelling.evaluate(element, Codebook)
        return found or resolve(operation, element)
    return resolve(operation, element)


def storage(element: DType) -> DType:
    """The dtype of the array that holds these codes."""
    if element.bits < 8:
        return UINT8
    return element if in_numpy(element) else INT8 if element == OCP_INT8 else UINT8


@cache
def table(element: DType) -> tuple[float, ...]:
    """The value of every code that the element's bits can spell."""
    values = element.values.tolist()
    return (*values, *values[-1:] * ((1 << element.bits) - len(values)))


def starts_at_zero(dtype: DType) -> bool:
    """Whether code 0, with which arrays are padded, has the value 0."""
    return dtype.bits > 8 or not table(dtype)[0]


@cache
def span(element: DType) -> tuple[float, float]:
    """The lowest and highest value that `quantize` gives a code. int8 leaves out -128."""
    unit = element.unit if isinstance(element, Integer) else 1
    return float(element.min * unit + (element == INT8)), float(element.max * unit)


def reach(element: DType) -> float:
    """The value that a block's largest magnitude is scaled to.

    A narrow signed integer has one more negative code than positive ones. Halfway between its two
    ends, no value is more than half a step from a code.
    """
    lowest, highest = span(element)
    if isinstance(element, Integer) and element.signed:
        return highest + 0.5 if element.bits < 8 else highest
    return max(-lowest, highest)


def headroom(element: DType) -> int:
    """The powers of two that a scale must stay below float32's top, lest a value overflow."""
    return max(math.frexp(max(map(abs, span(element))))[1] - 1, 0)


def as_format(element: DType) -> Format:
    """The float with the element's largest exponent and precision, for choosing a power of two."""
    if isinstance(element, Format):
        return element
    assert isinstance(element, Integer)
    exponent = math.frexp(span(element)[1])[1] - 1
    return Format(1, element.bits - 2, bias=1 - exponent, specials="none")


class WholeNumbers(NamedTuple):
    """An element's values as `unit` times whole numbers that a byte holds."""

    table: tuple[int, ...]
    unit: float
    is_exact: bool


@cache
def whole_numbers(element: DType) -> WholeNumbers | None:
    """What an integer dot product multiplies by, or None if the element has no such form.

    A codebook that is not made of such numbers is rounded to them, its largest magnitude to 127.
    """
    if element.bits > 8 or element.has_nan or element == Integer(1, signed=False):
        return None
    values = np.array(table(element))
    if isinstance(element, Integer):
        return WholeNumbers(tuple(int(x / element.unit) for x in values), element.unit, True)
    largest = float(abs(values).max())
    for bits in range(1, 9):  # of the largest whole number: the fewer, the better
        unit = math.ldexp(1.0, math.frexp(largest)[1] - bits)
        whole = values / unit
        if (whole == np.rint(whole)).all() and -128 <= whole.min() <= whole.max() <= 127:
            return WholeNumbers(tuple(map(int, whole)), unit, True)
    if isinstance(element, Format):
        return None
    unit = float(np.float32(largest / 127))
    return WholeNumbers(tuple(map(int, np.rint(values / unit))), unit, False)
