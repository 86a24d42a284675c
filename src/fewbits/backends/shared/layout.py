"""From a position among an array's row-major values to its place in blocked storage."""

from __future__ import annotations

from collections.abc import Sequence

from fewbits.backends.shared.values import V


def stored_at(position: V, axes: Sequence[Sequence[tuple[V, V]]]) -> V:
    """The offset in storage of the element at a row-major `position`.

    `axes` runs from the last axis to the first. Each lists (its length, its top digit's stride),
    and then the (size, stride) of its other digits, from the lowest.
    """
    offset = position * 0
    for i, ((length, top), *digits) in enumerate(axes, 1):
        index = position
        if i < len(axes):
            index, position = position % length, position // length
        for size, stride in digits:
            offset, index = offset + index % size * stride, index // size
        offset += index * top
    return offset
