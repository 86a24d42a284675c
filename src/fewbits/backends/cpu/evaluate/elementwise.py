"""Graphs without reductions."""

from __future__ import annotations

from functools import lru_cache, partial

import numpy as np

from fewbits.arrays.buffers import Buffer, as_buffer
from fewbits.backends.cpu.evaluate.operands import GraphVariant, Operands, pack_strides
from fewbits.backends.cpu.jit.compiler import Routine, Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value
from fewbits.backends.cpu.launch import launch
from fewbits.backends.cpu.memory import Strides
from fewbits.backends.cpu.tiling import locate, tiling_of
from fewbits.backends.shared.types import I64, PTR, uint
from fewbits.backends.shared.values import select
from fewbits.formats.dtypes import Integer
from fewbits.plan.blocks import Address
from fewbits.plan.calls import Evaluate
from fewbits.plan.graph import Graph
from fewbits.plan.launches import Commands, Constant, Launch, Plan
from fewbits.plan.walk import map_walk

PREFETCH_AHEAD = 2048  # bytes, measured on Ice Lake
_UNROLL = 8


@routine
def elementwise(f: Function, target: Target, variant: GraphVariant) -> None:
    arguments, parameters, task, _ = f.parameters(PTR, PTR, I64, PTR)
    operands, graph = Operands(target, variant, arguments, parameters), variant.graph
    top, rows, left, columns, origins = locate(operands.end, task, operands.bases)
    roots = [output.step for output in graph.outputs]
    repeated = [i for i, same in enumerate(variant.repeated) if same]
    numbers = operands.at(operands.root(), origins, columns)
    numbers.values(graph.steady(roots))
    with f.loop(top, top + rows) as row:
        start = operands.moved(origins, operands.rows, row)
        along_row = operands.at(numbers, start, columns)
        along_row.values(graph.steady(roots, repeated))
        with f.loop(left, left + columns, operands.lanes) as j:
            places, count = operands.moved(start, operands.columns, j), left + columns - j
            evaluator = operands.at(along_row, places, count, ahead=PREFETCH_AHEAD)
            operands.store(evaluator, places, count, closing=False)
    f.exit(operands.lost.value)


@routine
def look_up(f: Function, target: Target, source_size: int, out_size: int) -> None:
    """`out[i] = table[source[i]]`, one element at a time: gather instructions are no quicker."""
    arguments, parameters, task, _ = f.parameters(PTR, PTR, I64, PTR)
    source, out, table = ((arguments + 8 * i).load(PTR) for i in range(3))
    reads, writes = Strides(parameters), Strides(parameters + Strides.layout.size)
    tile = locate(writes.end + Strides.layout.size, task, [source, out, f.value(0, I64)])
    read_step, write_step = reads.column, writes.column
    dense = read_step.eq(source_size) & write_step.eq(out_size)
    with f.loop(tile.row, tile.row + tile.rows) as row:
        source = tile.origins[0] + (row * reads.row + tile.column * read_step)
        out = tile.origins[1] + (row * writes.row + tile.column * write_step)

        def one(code_at: Value, result_at: Value) -> None:
            code = code_at.load(uint(8 * source_size)).to(I64)
            result_at.store((table + code * out_size).load(uint(8 * out_size)))

        whole = select(dense, tile.columns & -_UNROLL, 0)
        with f.loop(0, whole, _UNROLL) as j:
            (source + j * source_size + PREFETCH_AHEAD).prefetch()
            for i in range(_UNROLL):
                one(source + j * source_size + i * source_size, out + j * out_size + i * out_size)
        with f.loop(whole, tile.columns) as j:
            one(source + j * read_step, out + j * write_step)


def _launch(call: Evaluate, target: Target, task: Routine | None = None, *more: Address) -> Launch:
    walk, source = map_walk(call)
    tiling = tiling_of(walk, (call.inputs + call.outputs)[source].dtype.itemsize, False, source)
    rows, columns = ([strides[axis] for strides in walk.strides] for axis in (-2, -1))
    task = task or elementwise(target, GraphVariant.of(call, columns))
    cost = 0.05 * call.work * (3 + len(call.graph.steps))
    parameters = (pack_strides(rows, columns), tiling.pack())
    return launch(task, tiling.tasks, (*Operands.arguments(call), *more), parameters, cost)


@lru_cache(maxsize=256)
def _table(graph: Graph, target: Target) -> Buffer:
    """A lone function's result for every code. Finding all 65536 takes about a millisecond."""
    size = graph.steps[0].detail[1].itemsize
    codes = as_buffer("table", np.arange(1 << 8 * size, dtype=f"u{size}"))
    table = as_buffer("table", np.empty(codes.spec.size, f"u{graph.outputs[0].dtype.itemsize}"))
    outputs = (table.spec,)
    call = Evaluate("table", graph, codes.spec.shape, (), (codes.spec,), outputs, outputs)
    Plan([_launch(call, target)]).run({"x0": codes, "x1": table})
    return table


def is_tabulated(graph: Graph) -> bool:
    """Whether results come from a table. Not if one could be a lost NaN, which must be flagged."""
    dtype = graph.outputs[0].dtype
    return graph.is_lone_function and (isinstance(dtype, Integer) or dtype.has_nan)


def prepare(call: Evaluate, target: Target) -> Commands:
    if not is_tabulated(call.graph):
        return [_launch(call, target)]
    task = look_up(target, *(spec.dtype.itemsize for spec in call.inputs + call.outputs))
    fetch = Constant("the table, made once", "table", partial(_table, call.graph, target))
    return [fetch, _launch(call, target, task, Address("table"))]
