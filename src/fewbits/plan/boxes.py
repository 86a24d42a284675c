"""A change of layout as a few strided casts.

Both sides cut an index into digits. If their cuts nest, then along the digits of both, each side is
simply strided. An axis that ends inside a block makes another box for each digit that it leaves.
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
# Of one axis: its first index, and its digits as (length, unit).
_Piece: TypeAlias = tuple[int, list[tuple[int, int]]]


class Box(NamedTuple):
    cast: Cast
    source: int  # where it starts on each side
    out: int


def steps_of(side: LaidOut) -> list[Steps]:
    """For each logical axis."""
    placement, found = side.placement, []
    for word, stride in zip(placement.words, side.spec.strides, strict=True):
        for digit in reversed(word):
            found.append((digit, stride))
            stride *= digit.length(placement.lifted)
    return [
        tuple(
            sorted(
                (d.low, stride)
                for d, stride in found
                if d.axis == axis and d.low < n and d.size != 1
            )
        )
        or ((1, 0),)
        for axis, n in enumerate(placement.shape, placement.first - len(placement.lifted))
    ]


def _offset(steps: Steps, index: int) -> int:
    offset = 0
    for low, stride in reversed(steps):
        digit, index = divmod(index, low)
        offset += digit * stride
    return offset


def _units(*sides: Steps) -> list[int]:
    return sorted({low for steps in sides for low, _ in steps}, reverse=True)


def objections(call: Relayout) -> list[str]:
    """Why the source is not strided in any boxes."""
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
    """One side of the box that has a piece of each axis, and where it starts."""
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
    """The source's start and strides count the row-major values of its whole array, by `unit`s."""
    steps = [((1, stride * unit),) for stride in call.view.strides]
    return list(_boxes(call, steps, call.view.offset * unit))


def radices(side: LaidOut) -> list[list[tuple[int, int]]]:
    """What takes a row-major position to a byte, for `lanes.layout.stored_at`."""
    axes = []
    for n, steps in zip(side.placement.shape, steps_of(side), strict=True):
        sizes = [n, *(high // low for (low, _), (high, _) in pairwise(steps))]
        axes += [list(zip(sizes, (steps[-1][1], *(s for _, s in steps[:-1])), strict=True))] * (
            n > 1
        )
    return axes[::-1]
