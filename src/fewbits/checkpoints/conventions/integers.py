"""What GPTQ, AWQ and compressed-tensors share: unsigned codes in words, in groups of columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays import rearranging
from fewbits.arrays.quantized import Quantized
from fewbits.checkpoints import models
from fewbits.checkpoints.container import Stored
from fewbits.checkpoints.settings import Settings, brief
from fewbits.checkpoints.source import Source, Weight
from fewbits.formats.dtypes import Integer
from fewbits.formats.layout import Layout, Shape
from fewbits.formats.packing import Bits
from fewbits.formats.schemes import BlockSize, Scheme, turned
from fewbits.ops.convert.blocked import to_layout
from fewbits.ops.convert.shuffle import Bytes, pack_codes, unpack_codes

SCALES = ("float16", "bfloat16", "float32")
_BY_COLUMNS = Layout("row column", "column row")


def require(tensor: Stored, dtypes: tuple[str, ...], shape: Shape | None = None) -> None:
    """Check a tensor's type, and its shape or else that it is a matrix with something in it."""
    fits = tensor.shape == shape if shape else len(tensor.shape) == 2 and all(tensor.shape)
    if tensor.dtype not in dtypes or not fits:
        wanted = list(shape) if shape else "a matrix"
        raise ValueError(f"{tensor} does not fit: it must be {' or '.join(dtypes)}, {wanted}.")


def words(codes: int, bits: int) -> int:
    """The 32-bit words that so many codes take."""
    return -(-codes * bits // 32)


def group_of(settings: Settings, *keys: str) -> int | None:
    """The size of a group under the first of these keys, or None for a whole row."""
    key = next((key for key in keys if key in settings.raw), keys[0])
    return None if settings.get(key, 128) == -1 else settings.size(key, 128)


def scheme_of(bits: int, is_symmetric: bool, block: BlockSize, scale: Stored) -> Scheme:
    return Scheme(Integer(bits, signed=is_symmetric), block, scale.dtype)


def transposed(matrix: NDArray[Any]) -> NDArray[Any]:
    """A copy, which NumPy takes several times longer to make."""
    result: NDArray[Any] = to_layout(matrix, _BY_COLUMNS).storage
    return result


def rebiased(stored: Bytes, bits: int, length: int) -> Bytes:
    """Rows of packed codes with each top bit inverted: two's complement from biased, or back."""
    tops = Bits(bits).pack(np.full(length, 1 << bits - 1, np.uint8))
    return stored[..., : len(tops)] ^ tops


def _order(groups: Stored, size: int) -> NDArray[np.intp] | None:
    """The columns, sorted by their groups. None if they are so already."""
    index = groups.read()
    order = np.argsort(index, kind="stable")
    if (index[order] != np.arange(len(index)) // size).any() and (index != -1).any():
        raise ValueError(f"{groups} does not divide the columns into groups of {size}.")
    return order if (np.diff(index) < 0).any() else None


def quantized(
    stored: Bytes,
    scale: NDArray[Any],
    zero: Bytes | None,
    scheme: Scheme,
    shape: Shape,
    groups: Stored | None = None,
) -> Quantized:
    """A weight from rows of unsigned codes. With no `zero`, the middle code stands for 0.

    Args:
        groups: each column's group, if the file says.
    """
    bits, length = scheme.element.bits, shape[-1]
    order = groups and _order(groups, (scheme.block or (1, None))[1] or length)
    if order is not None:
        stored = pack_codes(unpack_codes(stored, bits, length).take(order, -1), bits)
    data = stored[..., : -(-length * bits // 8)]
    data = rebiased(data, bits, length) if zero is None else data
    return Quantized(data, scale, scheme, shape, zero_point=zero, order=order)


def linear(
    source: Source,
    name: str,
    shape: Shape,
    scheme: Scheme,
    parts: tuple[Stored | None, ...],
    read: Callable[[], Quantized],
) -> Weight:
    """The weight of a layer that its tool stores as (outputs, inputs), even GPT-2's Conv1D."""
    stored = tuple(filter(None, parts))
    if not models.is_conv1d(name, source.config.raw):
        return Weight(name, shape, scheme, stored, read)

    def read_turned() -> Quantized:
        if (q := read()).order is not None:
            raise ValueError(
                f"tensor {brief(name)} is a Conv1D in activation order, which is not read."
            )
        return rearranging.transposed(q)

    return Weight(name, shape[::-1], turned(scheme), stored, read_turned)
