"""Strided views whose sizes may be symbols. Callers check that what they ask for is in range."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fewbits.plan.sizes import Size, hint, product


class Strided(NamedTuple):
    """Where an array's elements are, counted in elements. An axis of length 1 has stride 0."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    @staticmethod
    def of(shape: Sequence[Size], strides: Sequence[Size], offset: Size = 0) -> Strided:
        pairs = zip(shape, strides, strict=True)
        return Strided(tuple(shape), tuple(0 if n == 1 else s for n, s in pairs), offset)

    @staticmethod
    @lru_cache(maxsize=256)
    def dense(shape: tuple[Size, ...]) -> Strided:
        """A row-major array."""
        return Strided.of(shape, [product(shape[i + 1 :]) for i in range(len(shape))])

    def permuted(self, order: Sequence[int]) -> Strided:
        """With the axes in this order. One of length 1 may be left out."""
        shape, strides = (tuple(each[i] for i in order) for each in (self.shape, self.strides))
        return Strided(shape, strides, self.offset)

    def without(self, axis: int) -> Strided:
        """Without an axis, of which it keeps the first entry."""
        return self.permuted([i for i in range(len(self.shape)) if i != axis % len(self.shape)])

    def with_axis(self, axis: int) -> Strided:
        """With a new axis of length 1 before `axis`."""
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis, 1)
        strides.insert(axis, 0)
        return Strided.of(shape, strides, self.offset)

    def narrowed(self, axis: int, start: Size, length: Size, step: int = 1) -> Strided:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return Strided.of(shape, strides, self.offset + start * self.strides[axis])

    def expanded(self, shape: Sequence[Size]) -> Strided:
        """Broadcast to `shape`. An axis whose hint is 1 must be known to have that length."""
        own = [0 if hint(n) == 1 != hint(m) else s for n, s, m in self._aligned(shape)]
        return Strided.of(shape, [0] * (len(shape) - len(own)) + own, self.offset)

    def _aligned(self, shape: Sequence[Size]) -> list[tuple[Size, Size, Size]]:
        last = shape[len(shape) - len(self.shape) :]
        return list(zip(self.shape, self.strides, last, strict=True))

    def reshaped(self, shape: tuple[Size, ...]) -> Strided | None:
        """The same elements in row-major order, or None if that may need a copy."""
        runs: list[tuple[Size, Size]] = []  # the length and the stride of each evenly spaced run
        for length, stride in zip(self.shape, self.strides, strict=True):
            if runs and length != 1 and runs[-1][1] == length * stride:
                runs[-1] = runs[-1][0] * length, stride
            elif length != 1:
                runs.append((length, stride))
        length, stride = runs.pop() if runs else (1, 1)
        if not runs:
            steps = [each * stride for each in Strided.dense(shape).strides]
            return Strided.of(shape, steps, self.offset)
        strides: list[Size] = []
        taken: Size = 1
        for n in reversed(shape):
            if n != 1 and taken == length and runs:
                (length, stride), taken = runs.pop(), 1
            strides.insert(0, stride * taken)
            taken *= n
        return None if runs or taken != length else Strided.of(shape, strides, self.offset)
