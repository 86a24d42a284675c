"""Quantization schemes as data: which elements share a scale, and how both are stored."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from fewbits.formats import spelling
from fewbits.formats.codebooks import Codebook
from fewbits.formats.dtypes import (
    E4M3FN,
    E8M0,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT8,
    UINT8,
    DType,
    Format,
    Integer,
    holds,
    is_integer,
)
from fewbits.formats.elements import resolve_element

# The block extent that covers an axis of any length.
WHOLE = 1 << 62

ScaleRule: TypeAlias = Literal["floor", "ceil", "rceil", "even", "search"]
SCALE_RULES: tuple[ScaleRule, ...] = ("floor", "ceil", "rceil", "even")  # for a power of two

BlockSize: TypeAlias = tuple[int | None, int | None] | None
# The part that a grid of numbers plays in an array's values:
#     (code - zero_point) * (scale * super_scale) + offset * super_offset
Role: TypeAlias = Literal["scale", "zero_point", "offset", "super_scale", "super_offset"]
ROLES: tuple[Role, ...] = get_args(Role)
MOST_GRIDS = 4  # no scheme has both a zero point and an offset


@dataclass(frozen=True, init=False, repr=False)
class Scheme:
    """How an array is quantized: the format of its codes, and the blocks that share a scale.

    A 2 x 80 array in blocks of (1, 32) has a 2 x 3 grid of scales. A value is code * scale.

        columns    0-31    32-63   64-79      scales
        row 0    |   a   |   b   |  c  |      a b c
        row 1    |   d   |   e   |  f  |      d e f

    Args:
        element: the codes: a `Format` of up to 8 bits, "int2" to "int8", "uint2" to "uint8", or a
            `Codebook`. Unsigned integers get a zero point for each block, and their value is
            (code - zero_point) * scale.
        block: the (rows, columns) of the last two axes that share a scale, None standing for a
            whole axis. `block=None` gives the whole array one scale.
        scale: the scales' format, a float of 8 to 32 bits. One with a smaller range than float32,
            such as e4m3fn, is backed by a float32 `global_scale`. float16 has one only for codes
            that are floats.
        offset: in place of a zero point, the format of a number that is added to each block:
            code * scale + offset.
        signed_scale: whether a scale may be negative. A block's largest magnitude, whatever its
            sign, then lands on the element's longer side, such as int4's -8.
        super_block: a longer block, in which scales and offsets are themselves quantized, as in
            ggml's K types. `scale` and `offset` are then integer types, and each super-block has a
            float16 `super_scale` and `super_offset` that multiply them.
        global_last: whether `dequantize` multiplies by a global scale last, as bitsandbytes does:
            (code * scale) * global_scale. That changes at most a value's last bit.

    >>> Scheme("e4m3fn", (1, None)).name, Scheme("int4", (1, 128), "float16").name
    ('fp8', 'int4')
    >>> Scheme("uint4", (1, 32), "uint6", offset="uint6", super_block=(1, 256)).name
    'q4_k'
    """

    element: DType
    block: BlockSize
    scale: Format | Integer
    offset: Format | Integer | None = None
    signed_scale: bool = False
    super_block: BlockSize = None
    global_last: bool = False

    def __init__(
        self,
        element: object,
        block: BlockSize,
        scale: object = "float32",
        *,
        offset: object = None,
        signed_scale: bool = False,
        super_block: BlockSize = None,
        global_last: bool = False,
    ) -> None:
        if isinstance(element, list | tuple):
            raise TypeError("Scheme: element is a list. For a table of values, pass Codebook(it).")
        if isinstance(offset, bool):
            raise TypeError(f"Scheme: offset is {offset}, but must be a format such as 'float16'.")
        scales = resolve_element("Scheme", scale)
        self.__dict__.update(
            element=resolve_element("Scheme", element),
            block=_checked_block("block", block),
            scale=scales,
            offset=None if offset is None else resolve_element("Scheme", offset),
            signed_scale=bool(signed_scale) or (isinstance(scales, Integer) and scales.signed),
            super_block=_checked_block("super_block", super_block),
            global_last=bool(global_last),
        )
        if problem := _element_problem(self) or _grid_problem(self) or _super_problem(self):
            raise ValueError(f"Scheme: {problem}.")

    @staticmethod
    def named(name: str) -> Scheme:
        """The scheme with this short name, in any letter case, or constructor call.

        >>> Scheme.named("Q4_0").element, Scheme.named("Scheme(int3, (1, 64))").block
        (int4, (1, 64))
        """
        if not isinstance(name, str):
            raise TypeError(f"Scheme.named: got {type(name).__name__}, but needs a name.")
        return resolve_scheme("Scheme.named", name)

    @property
    def name(self) -> str:
        """The scheme's short name, or else its constructor call."""
        if self in _NAMES:
            return _NAMES[self]
        given = arguments_of(self)
        first = (repr(given.pop(key)) for key in ("element", "block", "scale"))
        return f"Scheme({', '.join([*first, *(f'{key}={x!r}' for key, x in given.items())])})"

    def __repr__(self) -> str:
        return self.name

    def __getstate__(self) -> dict[str, Any]:
        return arguments_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Scheme.__init__(self, **state)

    @property
    def has_zero_point(self) -> bool:
        return isinstance(self.element, Integer) and not self.element.signed and not self.offset


def arguments_of(scheme: Scheme) -> dict[str, Any]:
    """The constructor's arguments as plain data, less the keywords that have their defaults."""
    first = {"element": scheme.element.name, "block": scheme.block, "scale": scheme.scale.name}
    keywords = {
        "offset": scheme.offset and scheme.offset.name,
        "signed_scale": scheme.signed_scale and not scheme.super_block,
        "super_block": scheme.super_block,
        "global_last": scheme.global_last,
    }
    return first | {key: value for key, value in keywords.items() if value}


def with_blocks(scheme: Scheme, block: BlockSize, super_block: BlockSize = None) -> Scheme:
    return replace(scheme, block=block, super_block=super_block)


def _checked_block(name: str, block: object) -> tuple[int | None, ...] | None:
    if block is None:
        return None
    if isinstance(block, tuple | list) and len(block) == 2:
        sizes = [size for size in block if size is not None]
        if all(is_integer(size) and 0 < size < WHOLE for size in sizes):
            return tuple(None if size is None else operator.index(size) for size in block)
    raise ValueError(
        f"Scheme: {name} is {spelling.shown(block)}, but must be None or (rows, columns), "
        "each a positive integer or None."
    )


def _element_problem(scheme: Scheme) -> str | None:
    element = scheme.element
    if element.bits > 8 or element == Integer(1, signed=False):
        return (
            f"element is {element}, but must be a float of up to 8 bits, 'int2' to 'int8', "
            "'uint2' to 'uint8', or a Codebook"
        )
    if not holds(FLOAT32, element):
        return f"element is {element}, whose values float32 does not hold; try the default bias"
    if scheme.offset and not (isinstance(element, Integer) and not element.signed):
        return f"element is {element}, but only unsigned integers take an offset"
    is_two_sided = element.min < 0 and not isinstance(element, Format)
    if scheme.signed_scale and not is_two_sided:
        return f"element is {element}, but signed scales are for signed integers and codebooks"
    return None


def _grid_problem(scheme: Scheme) -> str | None:
    needs_sign = scheme.signed_scale or scheme.offset or scheme.has_zero_point
    for name, dtype in (("scale", scheme.scale), ("offset", scheme.offset)):
        if dtype is None:
            continue
        if scheme.super_block:
            if not (isinstance(dtype, Integer) and 2 <= dtype.bits <= 8 and dtype.unit == 1):
                return (
                    f"{name} is {dtype}, but in a super-block it must be an integer of 2 to 8 bits"
                )
        elif dtype not in FLOATS.values() or not 8 <= dtype.bits <= 32:
            return f"{name} is {dtype}, but must be a named float of 8 to 32 bits"
        elif needs_sign and dtype.bits == 8:
            return (
                f"{name} is {dtype}, but with a sign, zero point or offset it needs 16 or 32 bits"
            )
    if scheme.scale == E8M0 and isinstance(scheme.element, Codebook):
        return "scale is e8m0, whose rules are for floats and integers; try 'bfloat16'"
    return None


def _super_problem(scheme: Scheme) -> str | None:
    if scheme.super_block is None:
        return None
    if isinstance(scheme.element, Format) or scheme.has_zero_point:
        return (
            "a super-block needs signed integers, a codebook, or unsigned integers with an offset"
        )
    (one, short), (also_one, long) = block_shape(scheme, 2), _extents(scheme.super_block, 2)
    if one > 1:
        (short, one), (long, also_one) = (one, short), (also_one, long)
    if (one, also_one) != (1, 1) or long in (WHOLE, short) or long % short:
        return (
            f"super_block is {scheme.super_block} and block is {scheme.block}, but a super-block "
            "must be a run of several whole blocks, as (1, 256) is of (1, 32)"
        )
    return None


def resolve_scheme(operation: str, scheme: object) -> Scheme:
    if isinstance(scheme, Scheme):
        return scheme
    shown, found = spelling.shown(scheme), None
    if isinstance(scheme, str):
        try:
            found = SCHEMES.get(scheme.lower()) or spelling.evaluate(
                scheme, Scheme, Format, Codebook
            )
        except ValueError as problem:
            raise ValueError(f"{operation}: {shown} is no scheme. {problem}") from None
    if found is None:
        if mixture := re.fullmatch(r"(q\d_k)_(s|m|x?l)", str(scheme).lower()):
            raise ValueError(
                f"{operation}: {shown} is one of llama.cpp's mixtures of types. Use {mixture[1]}, "
                "and a budget of bits to give some layers a wider one."
            )
        error = ValueError if isinstance(scheme, str) else TypeError
        raise error(
            f"{operation}: unknown scheme {shown}. Use one of {', '.join(SCHEMES)}, or a Scheme "
            "such as Scheme('int3', (1, 64), 'float16')."
        )
    return found


def in_words(scheme: Scheme) -> str:
    """The scheme's name or, if it has none, a description such as "e3m4 scaled by row"."""
    if scheme in _NAMES:
        return scheme.name
    extents = "x".join(str(size or "all") for size in scheme.block or ())
    known = {"": "as a whole", "1xall": "by row", "allx1": "by column"}
    element = scheme.element.name.rpartition("_")[2]
    if element.startswith("Codebook"):
        element = f"a codebook of {len(scheme.element.values)}"
    elif isinstance(own := scheme.element, Format) and own.name.startswith("Format"):
        element = f"e{own.exponent_bits}m{own.mantissa_bits}"
    return f"{element} scaled {known.get(extents, f'in blocks of {extents}')}"


def turned(scheme: Scheme) -> Scheme:
    """The scheme of a transposed matrix, whose blocks are transposed too."""
    return with_blocks(scheme, *(x and x[::-1] for x in (scheme.block, scheme.super_block)))


def _extents(block: BlockSize, rank: int) -> tuple[int, ...]:
    if block is None:
        return (WHOLE,) * rank
    extents = (1,) * rank + tuple(size or WHOLE for size in block)
    return extents[len(extents) - rank :]


def block_shape(scheme: Scheme, rank: int) -> tuple[int, ...]:
    """A block's extent along each axis. Arrays of rank 0 and 1 count as one row."""
    return _extents(scheme.block, rank)


class GridFormat(NamedTuple):
    """One of a scheme's grids of numbers, which has an entry for each of its blocks."""

    dtype: Format | Integer  # of an entry: an integer takes a byte, whatever its range
    block: BlockSize

    def extents(self, rank: int) -> tuple[int, ...]:
        return _extents(self.block, rank)

    def shape(self, array: tuple[int, ...]) -> tuple[int, ...]:
        """The grid's shape for an array of that shape. Edge blocks may be short."""
        pairs = zip(array, self.extents(len(array)), strict=True)
        return tuple(1 if block == WHOLE else -(-length // block) for length, block in pairs)


@cache
def grids_of(scheme: Scheme) -> dict[Role, GridFormat]:
    """The scheme's grids, starting with that of its scales."""

    def entry(dtype: Format | Integer) -> GridFormat:
        byte = INT8 if dtype.signed else UINT8
        return GridFormat(byte if isinstance(dtype, Integer) else dtype, scheme.block)

    grids: dict[Role, GridFormat] = {"scale": entry(scheme.scale)}
    if scheme.has_zero_point:
        grids["zero_point"] = entry(UINT8)
    if scheme.offset:
        grids["offset"] = entry(scheme.offset)
    if scheme.super_block:
        grids["super_scale"] = GridFormat(FLOAT16, scheme.super_block)
    if scheme.super_block and scheme.offset:
        grids["super_offset"] = grids["super_scale"]
    return grids


@cache
def shares_bytes(scheme: Scheme) -> bool:
    """Whether a block's scale and offset are stored in one byte, the offset in its top half."""
    nibbles = (Integer(bits, signed=False) for bits in (2, 3, 4))
    return {scheme.scale, scheme.offset} <= set(nibbles)


@cache
def stored_grids(scheme: Scheme) -> dict[Role, GridFormat]:
    """Those of the scheme's grids that have an array of their own."""
    grids = grids_of(scheme).items()
    return {role: grid for role, grid in grids if not (role == "offset" and shares_bytes(scheme))}


def needs_range(scheme: Scheme) -> bool:
    """Whether a block's numbers depend on more than its largest magnitude."""
    return scheme.signed_scale or len(grids_of(scheme)) > 1


def grid_shape(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the scales of an array of this shape."""
    return grids_of(scheme)["scale"].shape(shape)


def has_global_scale(scheme: Scheme) -> bool:
    """Whether the block scales have so little range that they need a float32 global scale.

    The integer formats in use pair float16 scales with none, so neither do ours.
    """
    scale = scheme.scale
    is_short = isinstance(scale, Format) and scale.max_exponent < FLOAT32.max_exponent
    return is_short and (scale.bits == 8 or isinstance(scheme.element, Format))


def resolve_rule(operation: str, scheme: Scheme, rule: object) -> ScaleRule | None:
    """The rule that picks an e8m0 scale, or None for other scales, which round to nearest.

    "search" serves every scheme. It starts from the default.
    """
    if isinstance(rule, str) and rule.lower() == "search":
        return "search"
    if scheme.scale != E8M0:
        if rule is not None:
            raise ValueError(
                f"{operation}: scale_rule is {rule!r}, but {scheme} has {scheme.scale} scales, "
                "and only e8m0 needs a rule. Leave it out, or use 'search'."
            )
        return None
    if rule is None:  # the least error, as `python -m benchmarks rules` measures it
        return "even" if scheme.element.bits < 8 else "rceil"
    for known in SCALE_RULES:
        if isinstance(rule, str) and rule.lower() == known:
            return known
    raise ValueError(
        f"{operation}: unknown scale_rule {rule!r}. Use one of {', '.join(SCALE_RULES)} or search."
    )


def _k_type(element: str, block: int, scale: str, offset: str | None = None) -> Scheme:
    return Scheme(element, (1, block), scale, offset=offset, super_block=(1, 256))


SCHEMES = {
    "fp8": Scheme(E4M3FN, (1, None)),
    "fp8-tensor": Scheme(E4M3FN, None),
    "fp8-block": Scheme(E4M3FN, (128, 128)),
    "mxfp8": Scheme(E4M3FN, (1, 32), E8M0),
    "mxfp6": Scheme("e2m3", (1, 32), E8M0),
    "mxfp4": Scheme("e2m1", (1, 32), E8M0),
    "nvfp4": Scheme("e2m1", (1, 16), E4M3FN),
    "mxint8": Scheme("ocp_int8", (1, 32), E8M0),
    "int8": Scheme("int8", (1, None)),
    "int4": Scheme("int4", (1, 128), FLOAT16),
    "uint4": Scheme("uint4", (1, 128), FLOAT16),
    "nf4": Scheme("nf4", (1, 64)),
    # ggml's types
    "q8_0": Scheme("int8", (1, 32), FLOAT16),
    "q4_0": Scheme("int4", (1, 32), FLOAT16, signed_scale=True),
    "q4_1": Scheme("uint4", (1, 32), FLOAT16, offset=FLOAT16),
    "q5_0": Scheme("int5", (1, 32), FLOAT16, signed_scale=True),
    "q5_1": Scheme("uint5", (1, 32), FLOAT16, offset=FLOAT16),
    "q2_k": _k_type("uint2", 16, scale="uint4", offset="uint4"),
    "q3_k": _k_type("int3", 16, scale="int6"),
    "q4_k": _k_type("uint4", 32, scale="uint6", offset="uint6"),
    "q5_k": _k_type("uint5", 32, scale="uint6", offset="uint6"),
    "q6_k": _k_type("int6", 16, scale="int8"),
    "iq4_nl": Scheme("iq4", (1, 32), FLOAT16, signed_scale=True),
    "iq4_xs": _k_type("iq4", 32, scale="int6"),
}
_NAMES = {scheme: name for name, scheme in SCHEMES.items()}
