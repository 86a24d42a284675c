"""Quantization schemes as data: which elements share a scale, and how both are stored."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from fewbits.formats.dtypes import E4M3FN, E8M0, FLOAT32, FLOATS, Format, is_integer, resolve

# The block extent that covers an axis of any length.
WHOLE = 1 << 62

ScaleRule: TypeAlias = Literal["floor", "ceil", "rceil", "even"]
SCALE_RULES: tuple[ScaleRule, ...] = get_args(ScaleRule)


@dataclass(frozen=True, init=False, repr=False)
class Scheme:
    """How an array is quantized: the format of its codes, and the blocks that share a scale.

    A 2 x 80 array in blocks of (1, 32) has a 2 x 3 grid of scales. A value is code * scale.

        columns    0-31    32-63   64-79      scales
        row 0    |   a   |   b   |  c  |      a b c
        row 1    |   d   |   e   |  f  |      d e f

    Args:
        element: the codes' format, a signed float of 8, 6 or 4 bits.
        block: the (rows, columns) of the last two axes that share a scale, None standing for a
            whole axis. `block=None` gives the whole array one scale.
        scale: the scales' format, a float of 8 to 32 bits. One with a smaller range than float32,
            such as e4m3fn, is backed by a float32 `global_scale`.

    >>> Scheme("e4m3fn", (1, None)).name, Scheme("e2m1", (1, 32), "e8m0").name
    ('fp8', 'mxfp4')
    """

    element: Format
    block: tuple[int | None, int | None] | None
    scale: Format

    def __init__(
        self,
        element: object,
        block: tuple[int | None, int | None] | None,
        scale: object = "float32",
    ) -> None:
        codes, scales = resolve("Scheme", element), resolve("Scheme", scale)
        if codes not in FLOATS.values() or codes.bits > 8 or not codes.signed:
            raise ValueError(
                f"Scheme: element is {codes}, but must be a named, signed float of 8, 6 or 4 bits."
            )
        if scales not in FLOATS.values() or not 8 <= scales.bits <= 32:
            raise ValueError(
                f"Scheme: scale is {scales}, but must be a named float of 8 to 32 bits."
            )
        self.__dict__.update(element=codes, block=_checked_block(block), scale=scales)

    @property
    def name(self) -> str:
        """The scheme's short name, or else its constructor call."""
        known = (name for name, scheme in SCHEMES.items() if scheme == self)
        return next(known, f"Scheme({self.element.name!r}, {self.block}, {self.scale.name!r})")

    def __repr__(self) -> str:
        return self.name


def _checked_block(block: object) -> tuple[int | None, ...] | None:
    if block is None:
        return None
    if isinstance(block, tuple | list) and len(block) == 2:
        sizes = [size for size in block if size is not None]
        if all(is_integer(size) and 0 < size < WHOLE for size in sizes):
            return tuple(None if size is None else operator.index(size) for size in block)
    raise ValueError(
        f"Scheme: block is {block!r}, but must be None or (rows, columns), "
        "each a positive integer or None."
    )


SCHEMES = {
    "fp8": Scheme(E4M3FN, (1, None)),
    "fp8-tensor": Scheme(E4M3FN, None),
    "fp8-block": Scheme(E4M3FN, (128, 128)),
    "mxfp8": Scheme(E4M3FN, (1, 32), E8M0),
    "mxfp6": Scheme("e2m3", (1, 32), E8M0),
    "mxfp4": Scheme("e2m1", (1, 32), E8M0),
    "nvfp4": Scheme("e2m1", (1, 16), E4M3FN),
}


def resolve_scheme(operation: str, scheme: object) -> Scheme:
    if isinstance(scheme, Scheme):
        return scheme
    if isinstance(scheme, str) and scheme.lower() in SCHEMES:
        return SCHEMES[scheme.lower()]
    error = ValueError if isinstance(scheme, str) else TypeError
    raise error(
        f"{operation}: unknown scheme {scheme!r}. Use one of {', '.join(SCHEMES)}, or a Scheme."
    )


def in_words(scheme: Scheme) -> str:
    """The scheme's name or, if it has none, a description such as "e3m4 scaled by row"."""
    if scheme in SCHEMES.values():
        return scheme.name
    extents = "x".join(str(size or "all") for size in scheme.block or ())
    known = {"": "as a whole", "1xall": "by row", "allx1": "by column"}
    element = scheme.element.name.partition("_")[2]
    return f"{element} scaled {known.get(extents, f'in blocks of {extents}')}"


def turned(scheme: Scheme) -> Scheme:
    """The scheme of a transposed matrix, whose blocks are transposed too."""
    block = None if scheme.block is None else scheme.block[::-1]
    return Scheme(scheme.element, block, scheme.scale)


def block_shape(scheme: Scheme, rank: int) -> tuple[int, ...]:
    """A block's extent along each axis. Arrays of rank 0 and 1 count as one row."""
    if scheme.block is None:
        return (WHOLE,) * rank
    extents = (1,) * rank + tuple(size or WHOLE for size in scheme.block)
    return extents[len(extents) - rank :]


def grid_shape(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the scales of an array of this shape. Edge blocks may be short."""
    blocks = block_shape(scheme, len(shape))
    return tuple(1 if b == WHOLE else -(-n // b) for n, b in zip(shape, blocks, strict=True))


def has_global_scale(scheme: Scheme) -> bool:
    """Whether the block scales have so little range that they need a float32 global scale."""
    return scheme.scale.max_exponent < FLOAT32.max_exponent


def resolve_rule(operation: str, scheme: Scheme, rule: object) -> ScaleRule | None:
    """The rule that picks an e8m0 scale, or None for other scales, which round to nearest."""
    if scheme.scale != E8M0:
        if rule is not None:
            raise ValueError(
                f"{operation}: scale_rule is {rule!r}, but {scheme} has {scheme.scale} scales, "
                "and only e8m0 needs a rule. Leave it out."
            )
        return None
    if rule is None:  # the least error, as `python -m benchmarks rules` measures it
        return "even" if scheme.element.bits < 8 else "rceil"
    for known in SCALE_RULES:
        if isinstance(rule, str) and rule.lower() == known:
            return known
    raise ValueError(
        f"{operation}: unknown scale_rule {rule!r}. Use one of {', '.join(SCALE_RULES)}."
    )
