"""A change of layout as a few strided casts, each over a *box* of the array.

Both layouts split each index into digits (see `formats/layout.py`). If their block sizes nest, then
along the digits of both, each side is simply strided. An axis that ends inside a block needs one
more box for each digit of its remainder.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple, TypeAlias

from fewbits.arrays.buffers import ALIGNMENT, Spec
from fewbits.formats.views import View
from fewbits.plan.calls import Cast, LaidOut, Relayout, copying

# For one axis, from its lowest digit up: the digit's unit, and its stride.
Steps: TypeAlias = tuple[tuple[int, int], ...]
# The part of one axis that a box covers: its first index, and its digits as (length, unit).
_Piece: TypeAlias = tuple[int, list[tuple[int, int]]]


class Box(NamedTuple):
    cast: Cast
    source: int  # the box's offset on each side
    out: int


def steps_of(side: LaidOut) -> list[Steps]:
    """The unit and stride of each digit, for each logical axis of one side."""
    placement = side.placement
    found = []
    for word, stride in zip(placement.words, side.spec.strides, strict=True):
        for digit in reversed(word):
            found.append((digit, stride))
            stride *= digit.length(placement.lifted)
    axes = []
    for axis, n in enumerate(placement.shape, placement.first - len(placement.lifted)):
        own = [(d.low, s) for d, s in found if d.axis == axis and d.low < n and d.size != 1]
        axes.append(tuple(sorted(own)) or ((1, 0),))
    return axes


def _offset(steps: Steps, index: int) -> int:
    offset = 0
    for low, stride in reversed(steps):
        digit, index = divmod(index, low)
        offset += digit * stride
    return offset


def _units(*sides: Steps) -> list[int]:
    return sorted({low for steps in sides for low, _ in steps}, reverse=True)


def objections(call: Relayout) -> list[str]:
    """Why the change of layout cannot be done as strided casts, if it cannot."""
    whole = View.whole(call.source.placement.shape)
    if call.view != whole:
        pairs = zip(("sizes", "strides", "offset"), call.view, whole, strict=True)
        name, own, stored = next(pair for pair in pairs if pair[1] != pair[2])
        return [f"it is a view with {name} {own}, but its storage describes {stored}"]
    units = map(_units, steps_of(call.source), steps_of(call.out))
    uneven = [(a, b) for each in units for a, b in pairwise(each) if a % b]
    return [f"blocks of {a} and of {b} do not nest" for a, b in uneven]


def _pieces(length: int, units: list[int]) -> Iterator[_Piece]:
    start = 0
    for i, unit in enumerate(units):
        if count := (length - start) // unit:
            yield start, [(count, unit), *((a // b, b) for a, b in pairwise(units[i:]))]
            start += count * unit


def _part(spec: Spec, steps: Sequence[Steps], pieces: Sequence[_Piece]) -> tuple[Spec, int]:
    """One side's view of the box that takes these `pieces` of the axes, and its offset."""
    pairs = list(zip(steps, pieces, strict=True))
    start = sum(_offset(own, index) for own, (index, _) in pairs)
    axes = [(n, _offset(own, unit)) for own, (_, cuts) in pairs for n, unit in cuts if n > 1]
    shape, strides = (tuple(axis[i] for axis in axes) for i in (0, 1))
    aligned = spec.aligned and not start % ALIGNMENT
    return replace(spec, shape=shape, strides=strides, aligned=aligned), start


def _boxes(call: Relayout, source: Sequence[Steps], first: int) -> Iterator[Box]:
    out, specs = steps_of(call.out), (call.source.spec, call.out.spec)
    for pieces in product(*map(_pieces, call.view.shape, map(_units, source, out))):
        (read, start), (written, at) = map(_part, specs, (source, out), (pieces, pieces))
        converts = read.dtype != written.dtype
        cast = Cast(read, written, call.rounding) if converts else copying(read, written)
        yield Box(cast, first + start, at)


def strided_boxes(call: Relayout) -> list[Box]:
    return list(_boxes(call, steps_of(call.source), 0))


def gathered_boxes(call: Relayout, unit: int = 1) -> list[Box]:
    """Boxes for a gather. Source offsets are row-major positions in the base, times `unit`."""
    steps = [((1, stride * unit),) for stride in call.view.strides]
    return list(_boxes(call, steps, call.view.offset * unit))


def radices(side: LaidOut) -> list[list[tuple[int, int]]]:
    """The table by which `shared.layout.stored_at` maps a row-major position to a byte."""
    axes = []
    for n, steps in zip(side.placement.shape, steps_of(side), strict=True):
        sizes = [n, *(high // low for (low, _), (high, _) in pairwise(steps))]
        strides = [steps[-1][1], *(stride for _, stride in steps[:-1])]
        if n > 1:
            axes.append(list(zip(sizes, strides, strict=True)))
    return axes[::-1]
