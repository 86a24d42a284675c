"""Awkwardly strided inputs, copied a band at a time so that a kernel can run straight along."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from fewbits.arrays.buffers import Spec, contiguous
from fewbits.backends.cpu.convert import transpose
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.plan.blocks import Address
from fewbits.plan.calls import copying
from fewbits.plan.launches import Allocate, Commands, bound

_BAND, _LARGEST_BAND = 1 << 22, 1 << 24  # bytes; on Zen 4, smaller bands are slower


def is_transposed(spec: Spec) -> bool:
    """Whether a copy of the array is a transpose, and large enough to be worth compiling for."""
    return transpose.crosses(copying(spec))


def copy(spec: Spec, target: Target, source: str, slot: str) -> Commands:
    """Put a contiguous copy of `source` in a slot."""
    call = copying(spec)
    move = transpose.prepare(call, target)
    return [Allocate(slot, call.out), *bound(move, source=source, out=slot)]


def as_copied(spec: Spec) -> Spec:
    return contiguous(spec.dtype, spec.shape).broadcast_to(spec.shape)


class Bands(NamedTuple):
    axis: int
    length: int
    step: int

    @staticmethod
    def of(spec: Spec, grains: Mapping[int, int]) -> Bands | None:
        """Cut the longest axis in `grains`, at multiples of its grain. None if a band is huge."""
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

    def at(self, slot: str, spec: Spec, start: int) -> Address:
        """Where the band from `start` lies in an array."""
        return Address(slot, start * spec.strides[self.axis] if spec.shape[self.axis] > 1 else 0)

    def each(self, prepare: Callable[[int], Commands]) -> Iterator[tuple[int, Commands]]:
        """Each band's start, and the commands for a band of its length."""
        prepare = cache(prepare)
        for start in range(0, self.length, self.step):
            yield start, prepare(min(self.step, self.length - start))
