"""`pack`, and the `Packed` weight that it returns."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from fewbits.arrays import transfers
from fewbits.arrays.buffers import Array, Buffer, Spec, as_buffer, as_numpy, wrap
from fewbits.arrays.devices import Device
from fewbits.arrays.operands import Operand, OperandData, grid_slot
from fewbits.arrays.quantized import (
    Order,
    Quantized,
    blank,
    from_stored,
    grids_in,
    operand_of,
    place_state,
    restored,
    with_arrays,
    with_order,
)
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.cpu.matmul import pack as cpu
from fewbits.backends.gpu import pack as gpu
from fewbits.backends.reference import pack as reference
from fewbits.errors import require_version
from fewbits.formats.activations import checked_activations, require_integer_dots
from fewbits.formats.dtypes import numpy_dtype, resolve
from fewbits.formats.layout import Shape
from fewbits.formats.packing import Panels
from fewbits.formats.schemes import Role, Scheme
from fewbits.ops.convert.blocked import Blocked, plain_buffer
from fewbits.ops.trials import tried
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Pack
from fewbits.plan.dispatch import Kernel, Operation
from fewbits.plan.launches import Commands

_STATE_VERSION = 2  # which added activations. A weight without them is still written as 1.


def _describe(name: str, weight: Operand, rounds_input: bool) -> Pack:
    if len(shape := weight.codes.shape) != 2:
        raise ValueError(
            f"{name}: weight has shape {shape}, but must be a matrix (outputs, inputs). "
            "Pack each matrix of a stack by itself."
        )
    return Pack(weight.stored, replace(weight, rounds_input=rounds_input))


def _rows_for_a_gpu(kernel: Kernel[Pack]) -> Kernel[Pack]:
    """A CPU's kernel, made to keep plain rows if the weight is going back to a GPU."""

    def prepare(call: Pack, device: Device) -> Commands:
        return (reference.KERNEL if device.gpu else kernel).prepare(call, device)

    return replace(kernel, prepare=prepare)


_KERNELS = [*tried(gpu.KERNEL), *map(_rows_for_a_gpu, cpu.KERNELS), reference.KERNEL]
PACK = Operation("pack", _describe, _KERNELS, host)


def _at_home(result: Buffer, home: Spec) -> Array:
    """A kernel's result, uploaded if a GPU's weight was packed on the host."""
    if home.on_gpu and not result.spec.on_gpu:
        return transfers.place(result.owner, home.library, home.device)
    return result.owner


@lru_cache(maxsize=4096)
def _packed_operand(
    weight: Operand, panels: Panels, grid_panels: Panels | None, finite: bool, *grids: Spec
) -> Operand:
    """Weights that are alike get the same `Operand`, so that a model's layers share their plans."""
    scales, copies = weight.scales, iter(grids)

    def copied(spec: Spec) -> Spec:
        strides = (0, 0) if grid_panels else next(copies).strides
        return replace(spec, strides=strides, aligned=True).broadcast_to(spec.shape)

    if scales:
        scales = scales.map(lambda x: x._replace(spec=copied(x.spec)))._replace(panels=grid_panels)
    codes = replace(weight.codes, strides=(0, 0))
    return replace(weight, codes=codes, scales=scales, panels=panels, finite=finite)


class Packed:
    """A weight of shape (N, K), laid out for its device by `pack`, and still narrow.

    It owns its memory. `matmul`, `linear` and `dequantize` read it. A pickle holds the plain
    row-major weight, which is packed again wherever it is loaded.
    """

    def __init__(self, weight: Array, *, activations: str | None = None) -> None:
        source, is_quantized = as_stored("pack", weight), isinstance(weight, Quantized)
        if rounds_input := checked_activations("pack", activations) is not None:
            require_integer_dots("pack", weight.scheme if is_quantized else source.codes.spec.dtype)
        call, plan = PACK.plan(source.operand, rounds_input)
        slots: Slots = {"source": source.codes}
        slots |= zip(map(grid_slot, source.operand.roles), source.grids, strict=True)
        finite = not plan.run(slots)
        storage = as_buffer("pack", _at_home(slots["storage"], call.home))
        # It has the scheme and the global factors. On a CPU its arrays are only placeholders.
        self._outline: Quantized | None = None
        self._grids: dict[Role, Array] = {}
        globals_ = source.globals
        if is_quantized:
            own = [transfers.own_copy(x) for x in (weight.global_scale, weight.global_divisor)]
            self._grids = {x: _at_home(slots[grid_slot(x)], call.home) for x in grids_in(weight)}
            if call.source.on_gpu:
                data = _dense_rows(storage, call.source.shape[1])
                self._outline = from_stored(data, self._grids, weight.scheme, weight.shape, *own)
            else:
                self._outline = blank(weight.shape, weight.scheme, *own)
            globals_ = operand_of("pack", self._outline).globals
            self._outline = with_order(self._outline, weight.order)
        arrays = (self._grids.get(role, self._grids["scale"]) for role in source.operand.roles)
        grids = tuple(as_buffer("pack", array) for array in arrays)
        layouts = slots["panels"], slots.get("grid_panels")
        operand = _packed_operand(call.weight, *layouts, finite, *(grid.spec for grid in grids))
        self._operand = OperandData(operand, storage, grids, globals_)

    @property
    def shape(self) -> Shape:
        return self._operand.operand.codes.shape

    @property
    def scheme(self) -> Scheme | None:
        """The weight's scheme, or None if it was a plain array."""
        return self._outline.scheme if self._outline else None

    @property
    def activations(self) -> str | None:
        """ "int8" if products may round their input so, and otherwise None."""
        return "int8" if self._operand.operand.rounds_input else None

    @property
    def nbytes(self) -> int:
        """The size of the codes, the scales and their padding."""
        factors = (
            (self._outline.global_scale, self._outline.global_divisor) if self._outline else ()
        )
        parts = (self._operand.codes.owner, *self._grids.values(), *factors, order_of(self))
        return sum(int(part.nbytes) for part in parts if part is not None)

    def __repr__(self) -> str:
        kind = self.scheme or self._operand.operand.codes.dtype
        rounding = f", activations={self.activations!r}" if self.activations else ""
        return f"Packed(shape={self.shape}, {kind}{rounding})"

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
        codes = operand.panels.rows(storage.owner, picks, length)
        if outline is None or operand.scales is None:
            return wrap(codes.view(numpy_dtype(operand.codes.dtype)), library)
        if panels := operand.scales.panels:
            scheme, lengths = outline.scheme, {r: x.shape[1] for r, x in grids_in(outline).items()}
            grids = {role: panels.rows(x, picks, lengths[role]) for role, x in self._grids.items()}
        else:
            some = with_arrays(outline, outline.data, self._grids)[picks]
            scheme, grids = some.scheme, dict(grids_in(some))
        shape = (*picks.shape, self.shape[1])
        return with_arrays(outline, wrap(codes.view(np.uint8), library), grids, scheme, shape)

    def __getstate__(self) -> dict[str, Any]:
        codes, state = self._operand.operand.codes, dict[str, Any](version=1)
        if self.activations:
            state.update(version=_STATE_VERSION, activations=self.activations)
        if self._outline:
            return state | {"weight": unpacked(self)}
        plain = {"dtype": codes.dtype.name, **place_state(codes.library, codes.device)}
        return state | {"weight": _codes(self), **plain}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version("Packed: this pickle", state["version"], _STATE_VERSION)
        weight = state["weight"]
        if "dtype" in state:
            dtype = numpy_dtype(resolve("Packed", state["dtype"]))
            weight = restored(weight.view(dtype), state)
        Packed.__init__(self, weight, activations=state.get("activations"))


def _dense_rows(storage: Buffer, length: int) -> Array:
    """A view of a GPU's packed codes, which are row-major and perhaps padded."""
    return storage.owner.reshape(*storage.spec.shape[:2])[:, :length]


def _row_major(panels: Panels, storage: Array, shape: Shape) -> Array:
    array = transfers.fetch("pack", storage)
    plain = panels.placement(*shape).unpack(array.view(f"u{array.itemsize}"))
    return np.ascontiguousarray(plain).view(array.dtype)


def _codes(packed: Packed) -> Array:
    """The row-major codes, as unsigned integers."""
    operand, storage, *_ = packed._operand
    assert operand.panels is not None
    codes = _row_major(operand.panels, storage.owner, operand.stored.shape)
    return codes.view(f"u{codes.itemsize}")


def unpacked(packed: Packed) -> Array:
    """The array or `Quantized` that was packed."""
    (operand, storage, *_), outline = packed._operand, packed._outline
    codes = operand.codes
    if codes.on_gpu:
        return outline or _dense_rows(storage, codes.shape[1])
    if outline is None or operand.scales is None:
        return wrap(_codes(packed).view(numpy_dtype(codes.dtype)), codes.library)
    panels, shapes = operand.scales.panels, {r: x.shape for r, x in grids_in(outline).items()}
    grids = {
        role: _row_major(panels, grid, shapes[role]) if panels else grid.copy()
        for role, grid in packed._grids.items()
    }
    return with_arrays(outline, wrap(_codes(packed), codes.library), grids)


plain_operand = lru_cache(maxsize=4096)(Operand)


def order_of(x: Array) -> Order | None:
    """The order of a `Quantized`'s or a `Packed`'s columns. No kernel knows of it."""
    q = x._outline if isinstance(x, Packed) else x
    return q.order if isinstance(q, Quantized) else None


def without_order(x: Quantized | Packed) -> Array:
    """The weight whose columns are those of `x` as they are stored. Nothing is copied."""
    if isinstance(x, Quantized):
        return with_order(x, None)
    other = object.__new__(Packed)
    vars(other).update(vars(x), _outline=x._outline and with_order(x._outline, None))
    return other


def as_operand(operation: str, x: Array) -> OperandData:
    """Any array, `Blocked`, `Quantized` or `Packed`, as a kernel takes it."""
    if order_of(x) is not None:
        raise ValueError(
            f"{operation}: got a {type(x).__name__} whose columns are stored in another order, "
            "which only a product's second operand may be. Call dequantize first."
        )
    return as_stored(operation, x)


def as_stored(operation: str, x: Array) -> OperandData:
    """`as_operand`, for a caller that sees to any order of columns itself."""
    if isinstance(x, Packed):
        return x._operand
    if isinstance(x, Quantized):
        return operand_of(operation, x)
    buffer = plain_buffer(operation, x) if isinstance(x, Blocked) else as_buffer(operation, x)
    return OperandData(plain_operand(buffer.spec), buffer)


def pack(weight: Array, *, activations: str | None = None) -> Packed:
    """Copy a weight of shape (N, K), plain or `Quantized`, into the order that `linear` reads.

    The codes keep their format and their size, apart from padding N to a multiple of 64 at most.
    With a packed weight on a CPU, a row gives the same bits alone as in a batch of any size.
    The exception is AMX, which sums bfloat16 products of 16 rows or more in an order of its own.

    Args:
        weight: one that is already packed is returned as it is, unless `activations` asks for more.
        activations: "int8" lets a CPU round each input row to int8, in blocks of 32, and use its
            integer dot products. The weight's codes must fit in a byte as whole numbers: integers,
            codebooks, fp4 and e2m3 do. A GPU, a float64 product and a product with the weight's
            transpose, such as the input's gradient, leave the input as it is.

    >>> weight = pack(fb.quantize(np.full((3, 4), 1.75), "fp8"))
    >>> fb.linear(fb.ones(4, "bf16"), weight).tolist()
    [7.0, 7.0, 7.0]
    >>> quick = pack(fb.quantize(np.ones((1, 2)), "q4_0"), activations="int8")
    >>> fb.linear(np.float32([127, 0.4]), quick).tolist()
    [127.0]
    """
    if not isinstance(weight, Packed):
        return Packed(weight, activations=activations)
    is_met = checked_activations("pack", activations) in (None, weight.activations)
    return weight if is_met else Packed(unpacked(weight), activations=activations)
