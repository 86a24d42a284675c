"""AWQ's `gemm` layout: transposed, with eight outputs of one input in each word."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fewbits.arrays.quantized import Quantized
from fewbits.checkpoints.container import Stored
from fewbits.checkpoints.conventions import integers
from fewbits.checkpoints.conventions.integers import SCALES, require, transposed
from fewbits.checkpoints.source import Source, Weight
from fewbits.formats.schemes import grid_shape
from fewbits.ops.convert.shuffle import Bytes, pack_codes, shuffled, widened, wires_of

NAME = "AWQ"
_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # that a word's nibbles belong to, from the lowest


def applies(source: Source) -> bool:
    return source.method == "awq"


def _by_output(tensor: Stored) -> Bytes:
    """A byte for each nibble, and a row for each output."""
    wires = widened(wires_of(4).reshape(8, 4)[np.argsort(_OUTPUTS)])
    return transposed(shuffled(tensor.raw().reshape(-1, 4), wires).reshape(tensor.shape[0], -1))


def _weight(source: Source, module: str, group: int | None) -> Weight:
    name = f"{module}.weight"
    codes, zeros, scale = (
        source.take(f"{module}.{x}", name) for x in ("qweight", "qzeros", "scales")
    )
    require(codes, ("int32",))
    require(scale, SCALES)
    shape, scheme = (
        (8 * codes.shape[1], codes.shape[0]),
        integers.scheme_of(4, False, (1, group), scale),
    )
    require(scale, SCALES, grid_shape(scheme, shape)[::-1])
    require(zeros, ("int32",), (scale.shape[0], codes.shape[1]))

    def read() -> Quantized:
        rows = pack_codes(_by_output(codes), 4)
        return integers.quantized(rows, scale.read().T.copy(), _by_output(zeros), scheme, shape)

    return integers.linear(source, name, shape, scheme, (codes, zeros, scale), read)


def weights(source: Source) -> Iterator[Weight]:
    settings = source.quantization
    for key in ("version", "format", "checkpoint_format"):
        if settings.get(key, "gemm").lower() != "gemm":
            raise settings.refuse(key, "gemm, the only layout of AWQ that is read")
    if settings.get("backend", "").lower() == "llm-awq":
        raise settings.refuse("backend", "autoawq, since llm-awq's layout is not read")
    for key in ("bits", "w_bit"):
        if settings.get(key, 4) != 4:
            raise settings.refuse(key, "4")
    group = integers.group_of(settings, "group_size", "q_group_size")
    for module in source.ending_in(".qweight"):
        yield _weight(source, module, group)
    if extra := next(source.ending_in(".act.scales"), None):
        raise ValueError(
            f"{extra} is wrong without AWQ's scales of its activation, which are not read."
        )
