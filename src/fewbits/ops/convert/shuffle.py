"""Moving bits within blocks of bytes, between a file's layout of codes and our own.

A layout is data: an array of *wires*, one for each bit of the result, which says where that bit
comes from. So it is described by reshaping and joining `wires_of` a block, as one would its bits.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays.buffers import Spec, allocate, as_buffer, contiguous, publish
from fewbits.backends.cpu.convert import shuffle as cpu
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.reference import shuffle as reference
from fewbits.formats.dtypes import UINT8
from fewbits.plan.calls import Shuffle
from fewbits.plan.dispatch import Operation

Bytes: TypeAlias = NDArray[np.uint8]
Wires: TypeAlias = NDArray[
    Any
]  # (numbers, the bits of each from the lowest), as `Shuffle` has them
_ZERO, _RUN = -2, 32  # so many codes fill whole bytes, whatever their width


def _describe(_: str, source: Spec, wires: tuple[int, ...]) -> Shuffle:
    assert max(wires) < 16 * source.shape[1]
    return Shuffle(source, wires, contiguous(UINT8, (source.shape[0], len(wires) // 8)))


SHUFFLE = Operation("shuffle", _describe, [*cpu.KERNELS, reference.KERNEL], host)


def shuffled(blocks: Bytes, wires: Wires) -> Bytes:
    """A new block for each row of `blocks`."""
    source = as_buffer("shuffle", np.ascontiguousarray(blocks))
    call, plan = SHUFFLE.plan(source.spec, tuple(wires.ravel().tolist()))
    out = allocate(call.out)
    if call.work:
        plan.run({"source": source, "out": out})
    result: Bytes = publish(out)
    return result


def wires_of(length: int) -> Wires:
    """The wires that leave a block of so many bytes as it is."""
    return 2 * np.arange(8 * length).reshape(length, 8)


def toggled(numbers: Wires) -> Wires:
    """Invert each number's top bit: a float's negative, a biased integer's two's complement."""
    return np.column_stack([numbers[:, :-1], numbers[:, -1] ^ 1])


def widened(numbers: Wires, is_signed: bool = False) -> Wires:
    """Each number in a byte of its own."""
    top = numbers[:, -1:] if is_signed else np.full((len(numbers), 1), _ZERO)
    return np.hstack([numbers, *[top] * (8 - numbers.shape[1])])


def inverse(wires: Wires) -> Wires:
    """The wires that undo these, which must use every bit of their source."""
    flat = wires.ravel()
    (places,) = np.nonzero(flat >= 0)
    result = np.empty(flat.max() // 2 + 1, int)
    result[flat[places] >> 1] = 2 * places + (flat[places] & 1)
    return result


def _in_runs(rows: Bytes, size: int, wires: Wires, length: int) -> Bytes:
    """Shuffle each run of `size` bytes along the last axis, and keep `length` of the result."""
    padding = [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % size)]
    padded = np.pad(rows, padding) if padding[-1][1] else rows
    result = shuffled(padded.reshape(-1, size), wires)
    runs = padded.shape[-1] // size
    return result.reshape(*rows.shape[:-1], runs * result.shape[1])[..., :length]


def unpack_codes(stored: Bytes, bits: int, length: int) -> Bytes:
    """What `Bits(bits).unpack` gives, at the speed of memory."""
    size = _RUN * bits // 8
    return _in_runs(stored, size, widened(wires_of(size).reshape(_RUN, bits)), length)


def pack_codes(codes: Bytes, bits: int) -> Bytes:
    """What `Bits(bits).pack` gives, at the speed of memory."""
    return _in_runs(codes, _RUN, wires_of(_RUN)[:, :bits], -(-codes.shape[-1] * bits // 8))
