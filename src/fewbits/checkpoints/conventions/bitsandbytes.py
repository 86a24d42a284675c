"""bitsandbytes: int8 by row, and 4-bit codebooks whose blocks run along the flattened weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from fewbits.arrays.quantized import Quantized
from fewbits.checkpoints.container import Stored
from fewbits.checkpoints.conventions import integers
from fewbits.checkpoints.conventions.integers import require
from fewbits.checkpoints.settings import Settings
from fewbits.checkpoints.source import Source, Weight
from fewbits.formats.codebooks import Codebook
from fewbits.formats.float_mode import keeping_subnormals
from fewbits.formats.schemes import Scheme
from fewbits.ops.convert.shuffle import pack_codes

NAME = "bitsandbytes"
_STATE, _LONGEST_STATE = ".quant_state.bitsandbytes__", 1 << 16
_INT8, _FLOAT32 = Scheme("int8", (1, None), global_last=True), ("float32",)


def applies(source: Source) -> bool:
    """The 4-bit weights describe themselves, and diffusion models share them as lone files."""
    is_marked = any(_STATE in name or name.endswith(".SCB") for name in source.tensors)
    return source.method.startswith(NAME) or (not source.method and is_marked)


def _int8(source: Source, module: str) -> Weight:
    name = f"{module}.weight"
    codes, scale = source.take(name, f"{module}.SCB"), source.take(f"{module}.SCB", name)
    require(codes, ("int8",))
    require(scale, _FLOAT32, codes.shape[:1])
    layout = source.tensors.pop(f"{name}_format", None)
    if layout and layout.raw().any():
        raise ValueError(f"{layout} names one of cuBLAS's tiled layouts, but only rows are read.")

    def read() -> Quantized:
        return Quantized(codes.read(), scale.read(), _INT8, global_scale=1 / 127)

    return integers.linear(source, name, codes.shape, _INT8, (codes, scale), read)


def _absmax(
    source: Source, name: str, state: Settings, count: int
) -> tuple[list[Stored], Callable[[], NDArray[np.float32]]]:
    """The tensors that hold the blocks' scales, and how to read them. They may be quantized too."""
    codes = source.take(f"{name}.absmax", name)
    if "nested_blocksize" not in state.raw:
        require(codes, _FLOAT32, (count,))
        return [codes], codes.read
    table, scale = (source.take(f"{name}.nested_{x}", name) for x in ("quant_map", "absmax"))
    size, offset = state.size("nested_blocksize", 0), state.raw.get("nested_offset")
    if not isinstance(offset, int | float) or abs(offset) > 1e38:
        raise state.refuse("nested_offset", "a number")
    require(codes, ("uint8",), (count,))
    require(table, _FLOAT32, (256,))
    require(scale, _FLOAT32, (-(-count // size),))

    @keeping_subnormals()
    def read() -> NDArray[np.float32]:
        scales: NDArray[np.float32] = scale.read()[np.arange(count) // size]
        return table.read()[codes.read()] * scales + np.float32(offset)  # type: ignore[no-any-return]

    return [codes, table, scale], read


def _four_bits(source: Source, name: str, notes: Stored) -> Weight:
    state = Settings.parse(notes.raw()[:_LONGEST_STATE].tobytes(), str(notes))
    codes, table = source.take(name, notes.name), source.take(f"{name}.quant_map", name)
    shape, size = state.sizes("shape"), state.size("blocksize", 0)
    count = math.prod(shape)
    if len(shape) < 2 or not count or codes.nbytes != -(-count // 2):  # whatever their dtype says
        raise state.refuse("shape", f"that of a matrix of the {2 * codes.nbytes} codes in {codes}")
    require(table, _FLOAT32, (16,))
    parts, absmax = _absmax(source, name, state, -(-count // size))
    # Where blocks cross the ends of rows, they are cut into shorter ones that do not.
    run = math.gcd(size, shape[-1])
    scheme = Scheme(Codebook(table.read()), (1, run))

    def read() -> Quantized:
        raw, scale = codes.raw(), absmax()[np.arange(0, count, run) // size]
        if shape[-1] % 2:
            data = pack_codes(np.stack([raw >> 4, raw & 15], 1).ravel()[:count].reshape(shape), 4)
        else:
            data = (
                (raw >> 4 | raw << 4).view(np.uint8).reshape(*shape[:-1], -1)
            )  # the high came first
        return Quantized(data, scale.reshape(*shape[:-1], -1), scheme, shape)

    return integers.linear(source, name, shape, scheme, (codes, table, notes, *parts), read)


def weights(source: Source) -> Iterator[Weight]:
    for module in source.ending_in(".SCB"):
        yield _int8(source, module)
    for kind in ("nf4", "fp4"):
        for name in source.ending_in(_STATE + kind):
            yield _four_bits(source, name, source.take(name + _STATE + kind, name))
