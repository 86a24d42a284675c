"""Attention for decoding: a few queries on a long sequence of keys.

A task reads each key once for its whole group of heads. The queries are too few to fill the lanes,
so they stay rows, and each lane of the scores belongs to a key.
"""

from __future__ import annotations

import itertools
import operator
from typing import NamedTuple

from fewbits.backends.cpu import memory, scales
from fewbits.backends.cpu.attention import parts
from fewbits.backends.cpu.attention.parts import TILE_ROWS
from fewbits.backends.cpu.attention.task import GRIDS, AttentionTask, AttentionVariant, Scaler
from fewbits.backends.cpu.decode import decode
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, reduce, reduce_each
from fewbits.backends.cpu.jit.scheduler import exit_if_cancelled
from fewbits.backends.cpu.primitives import multiply_add
from fewbits.backends.shared.attention import HIDDEN, base_of, biased, inverse, marked
from fewbits.backends.shared.types import F32, I64, code_type
from fewbits.backends.shared.values import maximum, minimum, select
from fewbits.formats.dtypes import FLOAT32, DType, Format

MOST_ROWS = 16


class Streamed(NamedTuple):
    """Keys or values that are decoded in registers, straight from their rows."""

    dtype: DType
    scale: Format | None
    block: int = 0  # values of a row that share a scale, a power of two; or 0 for all


def _rows(
    t: AttentionTask, name: str, streamed: Streamed | None, first: Value, count: Value
) -> tuple[Value, Value]:
    """The address of a block's rows, and the bytes between them."""
    if streamed:
        return t.at(name, 0, first), t.matrix[name].row
    t.stage(name, 0, first, count, t.area["rows"])
    return t.area["rows"], t.matrix[name].pitch


def _scaler(
    t: AttentionTask, name: str, streamed: Streamed | None, first: Value, count: Value
) -> Scaler:
    """A function that applies a block's scales to a vector with a lane for each of its rows."""
    if not (streamed and streamed.scale) or streamed.block:
        return lambda values: values
    grid, globals = t.origin[GRIDS[name][0]], t.args.v if name == "v" else t.args.k
    axis, out = t.matrix[name].grids.axes[0].row, t.area["other_rows"]
    scales.spread(t.target, streamed.scale, grid, axis, globals, first, count, out)
    factors = out.load(F32[t.lanes])
    return lambda values: values * factors


def _block_scales(
    t: AttentionTask, name: str, streamed: Streamed, first: Value, count: Value
) -> Value:
    """Decode the scales of some rows into scratch. Returns the bytes that each row's take."""
    assert streamed.scale
    matrix, globals = t.matrix[name], t.args.v if name == "v" else t.args.k
    axes, out, blocks = matrix.grids.axes[0], t.area["other_rows"], matrix.width // streamed.block
    line = t.origin[GRIDS[name][0]] + first * axes.row.stride
    entries = scales.GridAxis(t.f.stack(I64[scales.GridAxis.layout.size // 8]))
    entries.update(stride=axes.column.stride, block=t.zero + 1, width=t.zero + 1, lane=t.zero)
    is_dense = axes.row.stride.eq(blocks * axes.column.stride)
    with t.f.loop(0, select(is_dense, 1, count)) as r:
        run = select(is_dense, count * blocks, blocks)
        scales.spread(
            t.target,
            streamed.scale,
            line + r * axes.row.stride,
            entries,
            globals,
            t.zero,
            run,
            out + 4 * r * blocks,
        )
    return 4 * blocks


def _dots(t: AttentionTask, k: Streamed | None, rows: Value, first: Value, count: Value) -> None:
    """Write the dot products of the queries with a block of keys, and prefetch its values."""
    f, target, area, v = t.f, t.target, t.area, t.matrix["v"]
    lanes, dtype = target.vector_bits // 32, k.dtype if k else FLOAT32
    source, step = _rows(t, "k", k, first, count)
    pitch, keys = t.matrix["q"].pitch, lanes // TILE_ROWS
    values, v_row, v_step = t.at("v", 0, first), v.row, v.column
    block = k.block if k else 0
    scales_pitch = _block_scales(t, "k", k, first, count) if k and block else t.zero

    def key(number: Value, d: Value) -> Value:
        codes = (source + number * step + d * dtype.itemsize).load(code_type(dtype)[t.lanes])
        decoded, own = (
            decode(target, codes, dtype, FLOAT32),
            area["other_rows"] + number * scales_pitch,
        )
        return parts.scaled(decoded, own + 4 * (d // block), block) if block else decoded

    with f.loop(0, rows, TILE_ROWS) as top, f.loop(0, count, keys) as j:
        sums = [f.variable(0, F32[lanes]) for _ in range(lanes)]
        queries = area["panel"] + top * pitch
        with f.loop(0, t.matrix["k"].width, t.lanes) as d:
            for start in range(0, keys, 2):  # two keys share each load of a query
                pair = range(keys)[start : start + 2]
                for i in pair:
                    ahead = values + (d * v_step + (j + i) * v_row)
                    memory.prefetch(ahead, t.lanes * dtype.itemsize, 2)
                pieces = [key(minimum(j + i, count - 1), d).split(lanes) for i in pair]
                for n, r in itertools.product(range(t.lanes // lanes), range(TILE_ROWS)):
                    query = (queries + (4 * d + r * pitch) + 4 * n * lanes).load(F32[lanes])
                    for total, own in zip(sums[r * keys + start :], pieces, strict=False):
                        total.value = multiply_add(target, own[n], query, total.value)
        scores = reduce_each([total.value for total in sums], operator.add)
        for r, some in enumerate(scores.split(keys)):
            (area["scores"] + 4 * ((top + r) * t.lanes + j)).store(some)


@routine
def few_queries(
    f: Function, target: Target, variant: AttentionVariant, k: Streamed | None, v: Streamed | None
) -> None:
    t = AttentionTask(f, target, variant)
    args, area, panel, line = t.args, t.area, F32[t.lanes], 4 * t.lanes
    rows, pitch, queries = args.group * args.queries, t.matrix["out"].pitch, t.matrix["q"].pitch
    padded, ones = rows + (TILE_ROWS - 1) & -TILE_ROWS, f.stack(panel)
    ones.store(f.value(1, panel))
    # Each row has a line of scores, a line of bias, a line of partial sums, and one maximum.
    row_sum, row_max = area["upstream"], area["other_panel"]
    with f.loop(0, args.group) as head:
        t.stage("q", head, t.zero, args.queries, area["panel"] + head * args.queries * queries)
    start, stop = t.visible_keys(t.zero, args.queries - 1)
    with f.loop(rows * queries, padded * queries, line) as offset:
        (area["panel"] + offset).store(f.value(0, panel))
    with t.attempts([(area["sums"], padded * pitch), (row_sum, rows * line)]) as product:
        with f.loop(0, rows) as r:
            (row_max + 4 * r).store(f.value(HIDDEN, F32))
        with f.loop(start, stop, t.lanes) as j:
            exit_if_cancelled(t.job)
            count, visible = minimum(stop - j, t.lanes), f.variable(0)
            with f.loop(0, args.group) as head, f.loop(0, args.queries) as i:
                bias = t.bias(head, i, j, count, along_keys=True)
                (area["bias"] + (head * args.queries + i) * line).store(bias)
                visible.value |= t.anywhere(bias.ne(HIDDEN)).to(I64)
            with f.when(visible.value.ne(0)):
                _dots(t, k, rows, j, count)
                by_key, by_value = _scaler(t, "k", k, j, count), _scaler(t, "v", v, j, count)
                with f.loop(0, args.group) as head, f.loop(0, args.queries) as i:
                    r = head * args.queries + i
                    at = area["scores"] + r * line
                    plain = t.scoring.scores(by_key(at.load(panel)))
                    scores = biased(plain, (area["bias"] + r * line).load(panel))
                    running = row_max + 4 * r, row_sum + r * line, area["sums"] + r * pitch
                    _update_row_max(t, scores, *running)
                    weights = t.decay(scores - base_of((row_max + 4 * r).load(F32)))
                    (row_sum + r * line).store((row_sum + r * line).load(panel) + weights)
                    drop = t.dropout(head, i, j, along_keys=True)
                    at.store(marked(scores, drop(by_value(weights))))
                (source, step), size = _rows(t, "v", v, j, count), v.dtype.itemsize if v else 4
                block = v.block if v else 0
                scales_pitch = _block_scales(t, "v", v, j, count) if v and block else t.zero
                with f.loop(0, t.matrix["v"].width, t.lanes) as d:
                    sums = (area["sums"] + 4 * d, pitch, rows, count, ones)
                    ahead = t.at("k", 0, j + t.lanes, d), t.matrix["k"].row
                    own = (area["other_rows"] + 4 * (d // block), scales_pitch) if block else ()
                    operands = area["scores"], line, 4, source + d * size, step
                    product.call(*operands, *sums, *ahead, *own)
    with f.loop(0, args.group) as head, f.loop(0, args.queries) as i:
        r = head * args.queries + i
        total = reduce((row_sum + r * line).load(panel), operator.add)
        _multiply(t, area["sums"] + r * pitch, pitch, inverse(total))
        t.emit("out", head, i, 1, area["sums"] + r * pitch)
        t.at("statistics", head, i, 0).store((row_max + 4 * r).load(F32))
        t.at("statistics", head, i, 1).store(total)


def _multiply(t: AttentionTask, address: Value, size: Value | int, factor: Value) -> None:
    with t.f.loop(0, size, 4 * t.lanes) as offset:
        (address + offset).store((address + offset).load(F32[t.lanes]) * factor)


def _update_row_max(
    t: AttentionTask, scores: Value, at: Value, row_sum: Value, sums: Value
) -> None:
    """If a score exceeds the row max that is stored `at`, raise that and rescale the sums."""
    before = at.load(F32)
    with t.f.when(t.anywhere(scores > before), rare=True):
        at.store(after := reduce(maximum(before.splat(t.lanes), scores), maximum))
        correction = t.decay((before - after).splat(t.lanes))
        _multiply(t, row_sum, 4 * t.lanes, correction)
        _multiply(t, sums, t.matrix["out"].pitch, correction)
