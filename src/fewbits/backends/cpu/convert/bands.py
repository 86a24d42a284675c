"""Awkwardly strided inputs, copied a band at a time so that a kernel can run straight along."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, TypeAlias, TypeVar

from fewbits.arrays.buffers import Buffer, Spec, allocate, contiguous
from fewbits.backends.cpu.convert import transpose
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.plan.calls import copying

_BAND, _LARGEST_BAND = 1 << 22, 1 << 24  # bytes; on Zen 4, smaller bands are slower

Copier: TypeAlias = Callable[[Buffer], Buffer]
_Plan = TypeVar("_Plan")


def is_transposed(spec: Spec) -> bool:
    """And large enough to be worth compiling for."""
    return transpose.crosses(copying(spec))


def copier(spec: Spec, target: Target) -> Copier:
    """A function that gives a contiguous copy of such an array."""
    move = transpose.prepare(call := copying(spec), target)

    def copy(source: Buffer) -> Buffer:
        move(source, result := allocate(call.out), 0)
        return result

    return copy


def copies(inputs: Sequence[Buffer], copiers: Mapping[int, Copier]) -> list[Buffer]:
    """With a copy in place of each that has a copier."""
    return [copiers[i](x) if i in copiers else x for i, x in enumerate(inputs)]


def as_copied(spec: Spec) -> Spec:
    return contiguous(spec.dtype, spec.shape).broadcast_to(spec.shape)


class Bands(NamedTuple):
    axis: int
    length: int
    step: int

    @staticmethod
    def of(spec: Spec, grains: Mapping[int, int]) -> Bands | None:
        """Along the longest of these axes, each of which may be cut at multiples of its grain."""
        if not grains:
            return None
        axis = max(grains, key=lambda i: spec.shape[i] // grains[i])
        length, grain = spec.shape[axis], math.lcm(grains[axis], 32)
        size = spec.size // length * spec.dtype.itemsize
        step = min(length, max(_BAND // size // grain, 1) * grain)
        return Bands(axis, length, step) if step * size <= _LARGEST_BAND else None

    def part(self, spec: Spec, count: int) -> Spec:
        """The first `count` along the axis, unless the array is repeated along it."""
        shape = list(spec.shape)
        shape[self.axis] = min(shape[self.axis], count)
        return replace(spec, shape=tuple(shape))

    def at(self, buffer: Buffer, spec: Spec, start: int) -> Buffer:
        return buffer.moved(start * spec.strides[self.axis] * (spec.shape[self.axis] > 1))

    def plans(self, prepare: Callable[[int], _Plan]) -> Iterator[tuple[int, _Plan]]:
        """Each band's start, and what has been prepared for its length."""
        prepare = cache(prepare)
        for start in range(0, self.length, self.step):
            yield start, prepare(min(self.step, self.length - start))
