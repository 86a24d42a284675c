"""ggml's blocks, each of which holds its own codes and scales, and our planar arrays.

Each layout is written once, as wires from a block to its share of each array. Writing a block takes
the inverse wires.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from fewbits.arrays.quantized import Quantized, from_stored, grids_in
from fewbits.formats.codebooks import Codebook
from fewbits.formats.dtypes import numpy_dtype
from fewbits.formats.layout import Shape
from fewbits.formats.schemes import SCHEMES, Scheme, stored_grids
from fewbits.ops.convert.shuffle import (
    Bytes,
    Wires,
    inverse,
    pack_codes,
    shuffled,
    toggled,
    widened,
    wires_of,
)

_STRIP = 1 << 12  # blocks that the gguf package expands at a time


def _cut(field: Wires, bits: int, run: int) -> Wires:
    """A field's numbers. A run of bytes gives every byte's lowest first, then the next."""
    return field.reshape(-1, run, 8 // bits, bits).swapaxes(1, 2).reshape(-1, bits)


def _join(*low_to_high: Wires) -> Wires:
    return np.hstack(low_to_high)


def _k_grids(field: Wires) -> tuple[Wires, Wires]:
    """Eight 6-bit scales and offsets. The last four of each are a nibble and two spare bits."""
    scales, offsets, nibbles = np.split(field, 3)
    return (
        widened(np.vstack([scales[:, :6], _join(nibbles[:, :4], scales[:, 6:])])),
        widened(np.vstack([offsets[:, :6], _join(nibbles[:, 4:], offsets[:, 6:])])),
    )


def _biased_scales(low: Wires, high: Wires) -> Wires:
    return widened(toggled(_join(low, high)), is_signed=True)


def _negated(half: Wires) -> Wires:
    return toggled(half.reshape(1, 16))


# The bytes in each field of a block, and how the fields give the codes and then each stored grid.
# d is a scale, m an offset, q the codes' low bits, h their high bits, and s small integer scales.
_LAYOUTS: dict[str, tuple[tuple[int, ...], Callable[..., tuple[Wires, ...]]]] = {
    "q8_0": ((2, 32), lambda d, q: (q, d)),
    "q4_0": ((2, 16), lambda d, q: (toggled(_cut(q, 4, 16)), d)),
    "q4_1": ((2, 2, 16), lambda d, m, q: (_cut(q, 4, 16), d, m)),
    "q5_0": ((2, 4, 16), lambda d, h, q: (toggled(_join(_cut(q, 4, 16), _cut(h, 1, 1))), d)),
    "q5_1": ((2, 2, 4, 16), lambda d, m, h, q: (_join(_cut(q, 4, 16), _cut(h, 1, 1)), d, m)),
    "q2_k": ((16, 64, 2, 2), lambda s, q, d, m: (_cut(q, 2, 32), s, d, _negated(m))),
    "q3_k": (
        (32, 64, 8, 4, 2),
        lambda h, q, s, s_high, d: (
            toggled(_join(_cut(q, 2, 32), _cut(h, 1, 32))),
            _biased_scales(_cut(s, 4, 8), _cut(s_high, 2, 4)),
            d,
        ),
    ),
    "q4_k": ((2, 2, 12, 128), lambda d, m, s, q: (_cut(q, 4, 32), *_k_grids(s), d, _negated(m))),
    "q5_k": (
        (2, 2, 12, 32, 128),
        lambda d, m, s, h, q: (_join(_cut(q, 4, 32), _cut(h, 1, 32)), *_k_grids(s), d, _negated(m)),
    ),
    "q6_k": (
        (128, 64, 16, 2),
        lambda q, h, s, d: (toggled(_join(_cut(q, 4, 64), _cut(h, 2, 32))), s, d),
    ),
    "iq4_nl": ((2, 16), lambda d, q: (_cut(q, 4, 16), d)),
    "iq4_xs": (
        (2, 2, 4, 128),
        lambda d, s_high, s, q: (
            _cut(q, 4, 16),
            _biased_scales(_cut(s, 4, 1), _cut(s_high, 2, 1)),
            d,
        ),
    ),
    "mxfp4": ((1, 16), lambda d, q: (_cut(q, 4, 16), d)),
    "nvfp4": ((4, 32), lambda d, q: (_cut(q, 4, 8), widened(d[:, :7]))),
}
WRITABLE = [name for name in _LAYOUTS if name != "nvfp4"]  # whose global scale has no place


class _Lattice(NamedTuple):
    """A type whose codes pick whole vectors from a table, which no kernel of ours does.

    But each value is `d * (2 * s + 1)` times one of a few numbers, so a codebook holds it exactly.
    """

    numbers: tuple[float, ...]
    fields: tuple[int, ...]
    scales: Callable[..., tuple[Wires, Wires | None]]  # d, and every s


def _both_signs(unit: float, *magnitudes: int) -> tuple[float, ...]:
    return tuple(sorted(sign * unit * x for x in magnitudes for sign in (-1, 1)))


_IQ1, _IQ2 = _both_signs(1 / 8, 1, 7, 9), _both_signs(1 / 8, 8, 25, 43)
_IQ3_XXS, _IQ3_S = _both_signs(1 / 4, *range(4, 53, 8), 62), _both_signs(1, *range(1, 16, 2))
_LATTICES = {
    "iq1_s": _Lattice(_IQ1, (2, 32, 16), lambda d, _, h: (d, h.reshape(8, 16)[:, 12:15])),
    "iq1_m": _Lattice(
        _IQ1,
        (48, 8),
        lambda _, s: (s.reshape(4, 16)[:, 12:], s.reshape(4, 16)[:, :12].reshape(16, 3)),
    ),
    "iq2_xxs": _Lattice(_IQ2, (2, 64), lambda d, q: (d, q.reshape(8, 64)[:, 60:])),
    "iq2_xs": _Lattice(_IQ2, (2, 64, 8), lambda d, _, s: (d, _cut(s, 4, 1))),
    "iq2_s": _Lattice(_IQ2, (2, 72, 8), lambda d, _, s: (d, _cut(s, 4, 1))),
    "iq3_xxs": _Lattice(_IQ3_XXS, (2, 64, 32), lambda d, _, s: (d, s.reshape(8, 32)[:, 28:])),
    "iq3_s": _Lattice(_IQ3_S, (2, 104, 4), lambda d, _, s: (d, _cut(s, 4, 1))),
    "tq1_0": _Lattice((-1, 0, 1), (52, 2), lambda _, d: (d, None)),
    "tq2_0": _Lattice((-1, 0, 1, 2), (64, 2), lambda _, d: (d, None)),
}
READABLE = [*_LAYOUTS, *_LATTICES]


def _fields(sizes: tuple[int, ...]) -> list[Wires]:
    return np.split(wires_of(sum(sizes)), np.cumsum(sizes[:-1]))


@cache
def _planes(kind: str) -> tuple[Wires, ...]:
    sizes, planes = _LAYOUTS[kind]
    return planes(*_fields(sizes))


def is_widened(kind: str) -> bool:
    """Whether the type is read into a scheme that takes more bits."""
    return kind in _LATTICES


@cache
def scheme_of(kind: str) -> Scheme:
    if kind in _LAYOUTS:
        return SCHEMES[kind]
    numbers, sizes, scales = _LATTICES[kind]
    if (s := scales(*_fields(sizes))[1]) is None:
        return Scheme(Codebook(numbers), (1, 256), "float16")
    return Scheme(Codebook(numbers), (1, 256 // len(s)), "uint5", super_block=(1, 256))


def _lattice_planes(kind: str, blocks: Bytes) -> list[Bytes]:
    """With d set to 1 and every s to 0, the gguf package gives the codebook's own numbers."""
    import gguf

    numbers, sizes, scales = _LATTICES[kind]
    d, s = scales(*_fields(sizes))
    kept, one = np.ones(8 * sum(sizes), bool), np.zeros(8 * sum(sizes), bool)
    for wires in (d, d if s is None else s):
        kept[wires >> 1] = False
    one[d.ravel() >> 1] = np.unpackbits(np.array([1], "<f2").view(np.uint8), bitorder="little")
    mask, ones = (np.packbits(bits, bitorder="little") for bits in (kept, one))
    by_eighths = np.zeros(256, np.uint8)  # a negative index wraps, as in a byte
    by_eighths[(8 * np.array(numbers)).astype(int)] = range(len(numbers))
    bits = scheme_of(kind).element.bits
    data = np.empty((len(blocks), 256 * bits // 8), np.uint8)
    for i in range(0, len(blocks), _STRIP):
        plain = blocks[i : i + _STRIP] & mask | ones
        values = gguf.dequantize(plain.reshape(1, -1), gguf.GGMLQuantizationType[kind.upper()])
        codes = by_eighths[(8 * values).astype(np.int16)].reshape(-1, 256)
        data[i : i + _STRIP] = pack_codes(codes, bits)
    odd = [] if s is None else [shuffled(blocks, widened(s)) * np.uint8(2) + np.uint8(1)]
    return [data, *odd, shuffled(blocks, d)]


def _without_negative_zeros(data: Bytes) -> Bytes:
    """ggml keeps fp4 values as integers, so its code 8 is +0."""
    is_set = (data & 0x77) + 0x77  # each nibble's top bit: whether its magnitude is not 0
    return (data & (is_set | 0x77)).view(np.uint8)


def decode(kind: str, rows: Bytes, shape: Shape) -> Quantized:
    """An array of this shape, from the bytes of its blocks."""
    scheme, sizes = (
        scheme_of(kind),
        _LAYOUTS[kind][0] if kind in _LAYOUTS else _LATTICES[kind].fields,
    )
    blocks = rows.reshape(-1, sum(sizes))
    if kind in _LAYOUTS:
        planes = [shuffled(blocks, wires) for wires in _planes(kind)]
    else:
        planes = _lattice_planes(kind, blocks)
    data, *arrays = (plane.reshape(*shape[:-1], -1) for plane in planes)
    if kind in ("mxfp4", "nvfp4"):
        data = _without_negative_zeros(data)
    if kind == "nvfp4":
        arrays[0][arrays[0] == 0x7F] = 0  # which ggml defines as 0, and not as a NaN
    pairs = zip(stored_grids(scheme).items(), arrays, strict=True)
    grids = {role: array.view(numpy_dtype(grid.dtype)) for (role, grid), array in pairs}
    return from_stored(data, grids, scheme, shape)


def encode(q: Quantized) -> Bytes:
    """The blocks of each row, for a scheme in `WRITABLE` whose blocks divide the rows."""
    planes = _planes(q.scheme.name)
    arrays = (np.ascontiguousarray(x).view(np.uint8) for x in (q.data, *grids_in(q).values()))
    shares = [x.reshape(-1, wires.size // 8) for x, wires in zip(arrays, planes, strict=True)]
    wires = inverse(np.concatenate([wires.ravel() for wires in planes]))
    return shuffled(np.hstack(shares), wires).reshape(*q.shape[:-1], -1)
