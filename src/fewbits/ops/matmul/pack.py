"""`pack`, and the `Packed` weight that it returns."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from fewbits.arrays import transfers
from fewbits.arrays.buffers import Array, Buffer, Spec, as_buffer, as_numpy, wrap
from fewbits.arrays.devices import Device
from fewbits.arrays.operands import NO_GLOBALS, Operand, OperandData, Scales
from fewbits.arrays.quantized import Quantized, operand_of, place_state, restored, with_arrays
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.cpu.matmul import pack as cpu
from fewbits.backends.gpu import pack as gpu
from fewbits.backends.reference import pack as reference
from fewbits.errors import require_version
from fewbits.formats.dtypes import numpy_dtype, resolve
from fewbits.formats.layout import Shape
from fewbits.formats.packing import Panels
from fewbits.formats.schemes import Scheme
from fewbits.ops.convert.blocked import Blocked, plain_buffer
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Pack
from fewbits.plan.dispatch import Kernel, Operation
from fewbits.plan.launches import Commands

_STATE_VERSION = 1


def _describe(name: str, weight: Operand) -> Pack:
    if len(shape := weight.codes.shape) != 2:
        raise ValueError(
            f"{name}: weight has shape {shape}, but must be a matrix (outputs, inputs). "
            "Pack each matrix of a stack by itself."
        )
    return Pack(weight.stored, weight)


def _rows_for_a_gpu(kernel: Kernel[Pack]) -> Kernel[Pack]:
    """A CPU's kernel, made to keep plain rows if the weight is going back to a GPU."""

    def prepare(call: Pack, device: Device) -> Commands:
        return (reference.KERNEL if device.gpu else kernel).prepare(call, device)

    return replace(kernel, prepare=prepare)


_KERNELS = [gpu.KERNEL, *map(_rows_for_a_gpu, cpu.KERNELS), reference.KERNEL]
PACK = Operation("pack", _describe, _KERNELS, host)


def _at_home(result: Buffer, home: Spec) -> Array:
    """A kernel's result, uploaded if a GPU's weight was packed on the host."""
    if home.on_gpu and not result.spec.on_gpu:
        return transfers.place(result.owner, home.library, home.device)
    return result.owner


@lru_cache(maxsize=4096)
def _packed_operand(codes: Spec, scales: Scales | None, panels: Panels, finite: bool) -> Operand:
    """Weights that are alike get the same `Operand`, so that a model's layers share their plans."""
    return Operand(replace(codes, strides=(0, 0)), scales, panels, finite=finite)


class Packed:
    """A weight of shape (N, K), laid out for its device by `pack`, and still narrow.

    It owns its memory. `matmul`, `linear` and `dequantize` read it. A pickle holds the plain
    row-major weight, which is packed again wherever it is loaded.
    """

    def __init__(self, weight: Array) -> None:
        source = as_operand("pack", weight)
        call, plan = PACK.plan(source.operand)
        slots: Slots = {"source": source.codes, "grid": source.grid}
        finite = not plan.run(slots)
        storage, panels = _at_home(slots["storage"], call.home), slots["panels"]
        # It holds the scales. On a CPU its data is a placeholder: one code, broadcast.
        self._outline: Quantized | None = None
        scales, grid, globals_ = None, None, NO_GLOBALS
        if isinstance(weight, Quantized):
            data = np.broadcast_to(np.uint8(0), call.source.shape)
            if call.source.on_gpu:
                data = storage.reshape(*storage.shape[:2])[:, : data.shape[1]]
            own = [transfers.own_copy(x) for x in (weight.global_scale, weight.global_divisor)]
            scale = _at_home(slots["scales"], call.home)
            self._outline = Quantized(
                data, scale, weight.scheme, weight.shape, global_scale=own[0], global_divisor=own[1]
            )
            scaled, _, grid, globals_ = operand_of("pack", self._outline)
            scales = scaled.scales
        operand = _packed_operand(source.operand.codes, scales, panels, finite)
        self._operand = OperandData(operand, as_buffer("pack", storage), grid, globals_)

    @property
    def shape(self) -> Shape:
        return self._operand.operand.codes.shape

    @property
    def scheme(self) -> Scheme | None:
        """The weight's scheme, or None if it was a plain array."""
        return self._outline.scheme if self._outline else None

    @property
    def nbytes(self) -> int:
        """The size of the codes, their padding and the scales."""
        scales = self._outline.nbytes - self._outline.data.nbytes if self._outline else 0
        return int(self._operand.codes.owner.nbytes + scales)

    def __repr__(self) -> str:
        return f"Packed(shape={self.shape}, {self.scheme or self._operand.operand.codes.dtype})"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a Packed is not a plain array. Call dequantize for its values.")

    def __getitem__(self, rows: Any) -> Array:
        """Rows, by an integer, a slice or a list of integers, as a `Quantized` or an array."""
        (operand, storage, *_), outline = self._operand, self._outline
        if isinstance(rows, tuple):
            raise IndexError("Packed: only rows can be taken. Index the result again for columns.")
        if operand.codes.on_gpu:
            return unpacked(self)[rows]
        assert operand.panels is not None
        (count, length), library = operand.stored.shape, operand.codes.library
        picks = np.arange(count)[rows if isinstance(rows, slice) else as_numpy("Packed", rows)]
        panel, lane = divmod(picks, operand.panels.width)
        steps = storage.owner[panel, :, lane]
        codes = np.array(steps.reshape(*picks.shape, math.prod(steps.shape[-2:]))[..., :length])
        if outline is None:
            return wrap(codes.view(numpy_dtype(operand.codes.dtype)), library)
        some = outline[picks]
        return with_arrays(some, wrap(codes.view(np.uint8), library), some.scale)

    def __getstate__(self) -> dict[str, Any]:
        codes = self._operand.operand.codes
        if self._outline:
            return {"version": _STATE_VERSION, "weight": unpacked(self)}
        plain = {"dtype": codes.dtype.name, **place_state(codes.library, codes.device)}
        return {"version": _STATE_VERSION, "weight": _codes(self), **plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version("Packed: this pickle", state["version"], _STATE_VERSION)
        weight = state["weight"]
        if "dtype" in state:
            dtype = numpy_dtype(resolve("Packed", state["dtype"]))
            weight = restored(weight.view(dtype), state)
        Packed.__init__(self, weight)


def _codes(packed: Packed) -> Array:
    """The row-major codes, as unsigned integers."""
    operand, storage, *_ = packed._operand
    assert operand.panels is not None
    bits = transfers.fetch("pack", storage.owner).view(f"u{storage.owner.itemsize}")
    return np.ascontiguousarray(operand.panels.placement(*operand.stored.shape).unpack(bits))


def unpacked(packed: Packed) -> Array:
    """The array or `Quantized` that was packed."""
    (operand, storage, *_), outline = packed._operand, packed._outline
    codes = operand.codes
    if codes.on_gpu and operand.panels:  # where it is row-major already
        return outline or storage.owner.reshape(*storage.spec.shape[:2])[:, : codes.shape[1]]
    if outline is None:
        return wrap(_codes(packed).view(numpy_dtype(codes.dtype)), codes.library)
    return with_arrays(outline, wrap(_codes(packed), codes.library), outline.scale.copy())


_plain_operand = lru_cache(maxsize=4096)(Operand)


def as_operand(operation: str, x: Array) -> OperandData:
    """Any array, `Blocked`, `Quantized` or `Packed`, as a kernel takes it."""
    if isinstance(x, Packed):
        return x._operand
    if isinstance(x, Quantized):
        return operand_of(operation, x)
    buffer = plain_buffer(operation, x) if isinstance(x, Blocked) else as_buffer(operation, x)
    return OperandData(_plain_operand(buffer.spec), buffer)


def pack(weight: Array) -> Packed:
    """Copy a weight of shape (N, K), plain or `Quantized`, into the order that `linear` reads.

    The codes keep their format and their size, apart from padding N to a multiple of 64 at most.
    With a packed weight on a CPU, a row gives the same bits alone as in a batch of any size.

    >>> weight = pack(fb.quantize(np.full((3, 4), 1.75), "fp8"))
    >>> fb.linear(fb.ones(4, "bf16"), weight).tolist()
    [7.0, 7.0, 7.0]
    """
    return weight if isinstance(weight, Packed) else Packed(weight)
