"""Rows that are looked up in a table, or quantized for a cache, as steps of a chain."""

from __future__ import annotations

from dataclasses import replace

from fewbits.arrays.buffers import Buffer, Spec, as_buffer
from fewbits.arrays.operands import Grid, Operand, Scales, grid_slot
from fewbits.arrays.quantized import Order
from fewbits.backends.cpu import take as cpu
from fewbits.backends.cpu.jit.compiler import host
from fewbits.formats import schemes
from fewbits.formats.dtypes import UINT8, DType, Integer
from fewbits.formats.packing import Bits
from fewbits.formats.schemes import Scheme
from fewbits.ops.chains.flow import Flow, Step, Value
from fewbits.ops.convert.quantize import DEQUANTIZE, FIT, QUANTIZE
from fewbits.ops.matmul.pack import Packed, as_operand, order_of
from fewbits.plan.calls import Table, Take, TakeColumns
from fewbits.plan.dispatch import Operation
from fewbits.plan.launches import Commands
from fewbits.plan.sizes import product
from fewbits.plan.strided import Strided

TAKE = Operation("look-up", lambda _, *parts: Take(*parts), cpu.KERNELS, host)
TAKE_COLUMNS = Operation("reorder", lambda _, *parts: TakeColumns(*parts), cpu.COLUMN_KERNELS, host)


def _plan_columns(*specs: Spec) -> Commands:
    return TAKE_COLUMNS.plan(*specs)[1].commands


def reordered(flow: Flow, x: Value, order: Order) -> Value:
    """`x[..., order]`, for a permutation of its columns."""
    flat = flow.reshape(x, (product(x.shape[:-1]), len(order)))
    out, fixed = flow.new(x.dtype, flat.shape, flat), {"order": as_buffer("reorder", order)}
    flow.operations.append(
        Step("reorder", _plan_columns, (), {"source": flat}, {"out": out}, fixed)
    )
    return out.seen(Strided.dense(x.shape))


def _plan_take(table: Table | None, *specs: Spec) -> Commands:
    indices, *plain, out = specs
    table = table or Table(plain[0].shape[0], 1, 1, plain[0].strides[0], 0, plain[0].strides[1])
    return TAKE.plan(table, indices, out)[1].commands


def _stored_rows(flow: Flow, indices: Value, stored: Buffer, rows: int, height: int) -> Value:
    """Rows of a plain matrix or of one in panels, as unsigned integers. They may be padded."""
    spec, size = stored.spec, stored.spec.dtype.itemsize
    table = Table(rows, height, 1, spec.strides[0], 0, spec.strides[1])
    if len(spec.shape) == 4:  # panels, steps along K, lanes, and the group of each step
        table, size = (
            table._replace(width=spec.shape[2], lane=spec.strides[2]),
            size * spec.shape[3],
        )
    out = flow.new(Integer(8 * size, signed=False), (*indices.shape, spec.shape[1]), indices)
    step = Step(
        "look-up", _plan_take, (table,), {"indices": indices}, {"out": out}, {"table": stored}
    )
    flow.operations.append(step)
    return out


def _plan_values(weight: Operand, *specs: Spec) -> Commands:
    """Dequantize what `_stored_rows` took from each of the weight's arrays."""
    *taken, out = specs

    def retyped(spec: Spec, like: Spec) -> Spec:
        shape, strides = (out.shape[0], like.shape[1]), (spec.strides[0], like.dtype.itemsize)
        return replace(spec, dtype=like.dtype, shape=shape, strides=strides).broadcast_to(shape)

    assert weight.scales
    by_slot = dict(zip(dict.fromkeys(weight.scales.slots), taken[1:], strict=True))
    pairs = zip(weight.scales.slots, weight.grids, strict=True)
    grids = (Grid(x.role, retyped(by_slot[slot], x.spec), (1, x.block[1])) for slot, x in pairs)
    rows = Operand(retyped(taken[0], weight.codes), Scales(tuple(grids)))
    return DEQUANTIZE.plan(rows, out.dtype)[1].commands


def look_up(flow: Flow, indices: Value, table: Packed | Value, dtype: DType) -> Value | None:
    """`table[indices]`, or None if the indices are not signed integers."""
    if not (isinstance(indices.dtype, Integer) and indices.dtype.signed and len(table.shape) == 2):
        return None
    if order_of(table) is not None:
        return None
    flat = flow.reshape(indices, [product(indices.shape)])
    shape = (*flat.shape, table.shape[1])
    if isinstance(table, Packed):
        data, rows = as_operand("look-up", table), table.shape[0]
        assert data.operand.scales
        stored = zip(data.operand.scales.slots, data.grids, data.operand.grids, strict=True)
        arrays = {"source": (data.codes, 1)} | {s: (x, grid.block[0]) for s, x, grid in stored}
        reads = {s: _stored_rows(flow, flat, x, rows, height) for s, (x, height) in arrays.items()}
        out, fixed = (
            flow.new(dtype, shape, flat),
            dict(zip(("factor", "divisor"), data.globals, strict=True)),
        )
        step = Step(
            "dequantize", _plan_values, (data.operand,), reads, {"out": out}, fixed | {"key": 0}
        )
    else:
        out = flow.new(dtype, shape, flat, table)
        step = Step("look-up", _plan_take, (None,), {"indices": flat, "table": table}, {"out": out})
    flow.operations.append(step)
    return out.seen(Strided.dense((*indices.shape, table.shape[1])))


def parts_of_a_row(scheme: Scheme, length: int) -> dict[str, tuple[DType, int]]:
    """The codes and grids of one row, by slot: an integer type as wide as theirs, and a length."""
    (size,) = Bits(scheme.element.bits).storage_shape((length,))
    codes: dict[str, tuple[DType, int]] = {"out": (UINT8, size)}
    return codes | {
        grid_slot(role): (Integer.as_wide_as(grid.dtype), grid.shape((1, length))[1])
        for role, grid in schemes.stored_grids(scheme).items()
    }


def _plan_codes(scheme: Scheme, x: Spec, *_: Spec) -> Commands:
    if schemes.needs_range(scheme):
        return FIT.plan(x, scheme, "nearest")[1].commands
    rule = schemes.resolve_rule("quantize", scheme, None)
    return QUANTIZE.plan(x, scheme, "nearest", rule, False, False)[1].commands


def quantize(flow: Flow, x: Value, scheme: Scheme) -> list[Value]:
    """The `parts_of_a_row` of each row, in a scheme that has no global scale."""
    parts = parts_of_a_row(scheme, flow.assume.fixed(x.shape[-1]))
    rows = flow.reshape(x, (product(x.shape[:-1]), x.shape[-1]))
    writes = {s: flow.new(dtype, (*x.shape[:-1], n), rows) for s, (dtype, n) in parts.items()}
    fixed = {"key": 0, "factor": 1.0, "divisor": 1.0}
    flow.operations.append(
        Step("quantize", _plan_codes, (scheme,), {"source": rows}, writes, fixed)
    )
    return list(writes.values())
