"""From a position among an array's row-major values to its place in blocked storage."""

from __future__ import annotations

from collections.abc import Sequence

from fewbits.backends.shared.values import V


def stored_at(position: V, axes: Sequence[Sequence[tuple[V, V]]]) -> V:
    """From the last axis on, each has (its length, its top digit's stride), and then the (size,
    stride) of its other digits, from the lowest.
    """
    offset = position * 0
    for i, ((length, top), *digits) in enumerate(axes, 1):
        index, position = (
            (position % length, position // length) if i < len(axes) else (position,) * 2
        )
        for size, stride in digits:
            offset, index = offset + index % size * stride, index // size
        offset += index * top
    return offset
