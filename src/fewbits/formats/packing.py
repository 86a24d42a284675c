"""The storage orders that the kernels read: panels of a weight, and codes narrower than a byte."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits.formats.layout import Layout, Placement

# K is padded to this many values, so that a kernel's inner loop needs no remainder.
K_STEP = 4


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


class Panels(NamedTuple):
    """A packed (N, K) weight: [N / width][K / group][width][group], padded with zero codes.

    A panel holds all of K for `width` outputs, in the order in which a microkernel reads it.
    With width 4 and group 2, and each element written as its n and then its k:

        panel 0    00 01 10 11 20 21 30 31 | 02 03 12 13 22 23 32 33 | ...
        panel 1    40 41 50 51 60 61 70 71 | 42 43 52 53 62 63 72 73 | ...
    """

    width: int
    group: int
    multiple: int = K_STEP  # what K is padded to

    @property
    def layout(self) -> Layout:
        width, group, k = self
        return Layout("n k", f"n//{width} k//{k}*k%{k}//{group} n%{width} k%{group}", name="panels")

    def placement(self, n: int, k: int) -> Placement:
        return Placement.of("pack", self.layout, (n, k), 1)

    def rows(self, storage: NDArray[Any], picks: NDArray[np.intp], k: int) -> NDArray[Any]:
        """A row-major copy of some rows of a matrix that is stored so."""
        panel, lane = divmod(picks, self.width)
        steps = storage[panel, :, lane]
        return np.array(steps.reshape(*picks.shape, math.prod(steps.shape[-2:]))[..., :k])


class Bits(NamedTuple):
    """Codes packed into bytes along the last axis, lowest bits first. Each row starts on a byte.

    Codes a, b, c, d lie like this, with each byte's top bit on the left:

                  byte 0      byte 1      byte 2
        4 bits    bbbbaaaa    ddddcccc
        6 bits    bbaaaaaa    ccccbbbb    ddddddcc
    """

    bits: int

    def storage_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], *(-(-length * self.bits // 8) for length in shape[-1:]))

    def logical_shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the codes that fill bytes of shape `stored`."""
        return (*stored[:-1], *(size * 8 // self.bits for size in stored[-1:]))

    def codes_per(self, unit_bits: int) -> int:
        """The fewest codes that fill a whole number of units of `unit_bits` bits."""
        return unit_bits // math.gcd(unit_bits, self.bits)

    def pack(self, codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
        bits = np.unpackbits(codes[..., None], -1, self.bits, "little")
        rows = bits.reshape(*codes.shape[:-1], codes.shape[-1] * self.bits)
        return np.packbits(rows, -1, "little")

    def unpack(self, storage: NDArray[np.uint8], length: int) -> NDArray[np.uint8]:
        rows = np.unpackbits(storage, -1, length * self.bits, "little")
        bits = rows.reshape(*storage.shape[:-1], length, self.bits)
        return np.packbits(bits, -1, "little")[..., 0]
