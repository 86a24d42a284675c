"""Strided views of an array's row-major values. Strides and offsets count elements, not bytes."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from fewbits.formats.dtypes import is_integer


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int], offset: int) -> View:
        """A view in normal form: unused strides are 0, so that equal views compare equal."""
        if not all(shape):
            return View(tuple(shape), (0,) * len(shape), 0)
        kept = (stride if n > 1 else 0 for n, stride in zip(shape, strides, strict=True))
        return View(tuple(shape), tuple(kept), offset)

    @staticmethod
    def whole(shape: Sequence[int]) -> View:
        return View.of(shape, [math.prod(shape[i + 1 :]) for i in range(len(shape))], 0)

    def fits(self, size: int) -> bool:
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return not all(self.shape) or 0 <= self.offset + low <= self.offset + high < size

    def permuted(self, order: Sequence[int]) -> View:
        shape = [self.shape[i] for i in order]
        return View.of(shape, [self.strides[i] for i in order], self.offset)

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """The same elements in another shape, or None if no strides can express that."""
        if not all(shape):
            return View.whole(shape)
        runs: list[tuple[int, int]] = []  # (length, stride) of evenly spaced elements
        for n, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == n * stride:
                runs[-1] = runs[-1][0] * n, stride
            elif n != 1:
                runs.append((n, stride))
        strides, left, stride = [], 1, 0
        for n in reversed(shape):
            if left == 1 and n != 1:
                left, stride = runs.pop()
            if left % n:
                return None
            strides.append(stride)
            left, stride = left // n, stride * n
        return View.of(shape, strides[::-1], self.offset)

    def indexed(self, key: tuple[Any, ...]) -> View:
        """The view that NumPy's basic indexing would give for `key`."""
        ellipses = [i for i, item in enumerate(key) if item is ...]
        spare = len(self.shape) - sum(item is not None and item is not ... for item in key)
        if spare < 0 or len(ellipses) > 1:
            raise IndexError(f"Blocked: {key} is too many indices for the shape {self.shape}.")
        at = ellipses[0] if ellipses else len(key)
        shape, strides, offset = [], [], self.offset
        axes = zip(self.shape, self.strides, strict=True)
        for item in (*key[:at], *[slice(None)] * spare, *key[at + 1 :]):
            n, stride = (1, 0) if item is None else next(axes)
            if item is None or isinstance(item, slice):
                taken = range(n)[item or slice(None)]
                shape.append(len(taken))
                strides.append(stride * taken.step)
                offset += stride * taken.start
            else:
                offset += stride * _position(item, n)
        return View.of(shape, strides, offset)


def _position(item: Any, length: int) -> int:
    if isinstance(item, bool) or not is_integer(item):
        raise IndexError(
            "Blocked: it takes only integers, slices, None and an ellipsis. Index the result of "
            "from_layout() instead."
        )
    if not -length <= (index := operator.index(item)) < length:
        raise IndexError(f"Blocked: the index {index} is outside an axis of length {length}.")
    return index % length
