"""The cast kernel, which with scales also quantizes and dequantizes."""

from __future__ import annotations

from typing import NamedTuple

from fewbits.arrays import Buffer, contiguous
from fewbits.calls import Cast
from fewbits.cpu import memory, scales, tiers
from fewbits.cpu.decode import code_type, decode, float_type, integers
from fewbits.cpu.encode import noise
from fewbits.cpu.memory import Strides, strides_of
from fewbits.cpu.tiling import locate
from fewbits.cpu.walk import block_walk, plain_walk
from fewbits.dispatch import Runner
from fewbits.formats import FLOAT64, UINT8, DType, Format, Integer, holds, working_format
from fewbits.jit.compiler import Target, routine
from fewbits.jit.ir import F32, I64, PTR, U64, Function, Value, Variable, maximum, minimum, select
from fewbits.jit.pool import Launch, threads_for
from fewbits.jit.record import Field, Nested, Record
from fewbits.rounding import Rounding

_SCALED_COLUMNS = 2048  # a row of spread scales stays in the L1 cache
_PREFETCH_AHEAD = 4096  # bytes, measured on Zen 3
_STREAM_FROM = 32 << 20  # output bytes, past which no last-level cache would keep them


class _Arguments(Record):
    source = Field(PTR)
    out = Field(PTR)
    grid = Field(PTR)
    key = Field(U64)


class _Plan(Record):
    """Followed by the tiling."""

    source = Nested(Strides)
    out = Nested(Strides)
    index = Nested(Strides)
    grid = Nested(scales.Grid)
    stream = Field()


class _Recipe(NamedTuple):
    """The part of a `Cast` that the code is specialized on."""

    source: DType
    out: DType
    rounding: Rounding
    scaled: bool
    divide: bool
    via: Format | None
    store: Rounding | None


def _convert(
    target: Target,
    recipe: _Recipe,
    codes: Value,
    count: Value,
    scale: Value,
    random: Value | None,
    lost: Variable,
) -> Value:
    source, work, rounding = recipe.source, working_format(recipe.source), recipe.rounding
    stays_integer = isinstance(recipe.out, Integer) or not holds(FLOAT64, source)
    if isinstance(source, Integer) and stays_integer and not recipe.scaled:
        values = integers(codes, source)
    else:
        values = decode(target, codes, source, work)
    if recipe.scaled:
        factors = scale.load(F32[codes.type.lanes]).to(float_type(work))
        values = _divide(values, factors, work) if recipe.divide else values * factors
    if recipe.via and recipe.store:
        codes = memory.encode_noting_nan(target, values, count, recipe.via, rounding, lost, random)
        values = decode(target, codes, recipe.via, working_format(recipe.via))
        rounding = recipe.store
    return memory.encode_noting_nan(target, values, count, recipe.out, rounding, lost, random)


def _divide(values: Value, factors: Value, work: Format) -> Value:
    """A quotient that overflows is still a finite overflow, to be saturated."""
    quotient = values / factors
    clamped = maximum(minimum(quotient, work.max), -work.max)
    return select(abs(values) > work.max, values, clamped)


@routine
def cast(f: Function, target: Target, recipe: _Recipe) -> None:
    address, plan_address, task, scratch = f.parameters(PTR, PTR, I64, PTR)
    arguments, plan = _Arguments(address), _Plan(plan_address)
    tile = locate(
        plan.end, task, [arguments.source, arguments.out, arguments.grid, f.value(0, I64)]
    )
    source, out, grid, index = tile.origins
    lanes = _lanes(target, recipe)
    source_step, out_step, index_step = plan.source.column, plan.out.column, plan.index.column
    out_size, key = recipe.out.itemsize, arguments.key
    alignment = min(64, lanes * out_size)
    lost, spread_line = f.variable(0), Variable(grid)

    with f.loop(tile.row, tile.row + tile.rows) as row:
        source_row = source + (row * plan.source.row + tile.column * source_step)
        out_row = out + (row * plan.out.row + tile.column * out_step)
        index_row = index + row * plan.index.row + tile.column * index_step
        if recipe.scaled:
            line = grid + plan.grid.row.offset(row)
            with f.when(row.eq(tile.row) | line.to(I64).ne(spread_line.value.to(I64))):
                scales.spread(line, plan.grid.column, tile.column, tile.columns, scratch)
                spread_line.value = line
        # To stream, a short first vector brings the output to alignment.
        misalignment = out_row.to(I64) & (alignment - 1)
        stream = plan.stream.ne(0) & (misalignment & (out_size - 1)).eq(0)
        head = ((0 - misalignment) & (alignment - 1)) // out_size
        done, step = f.variable(0), Variable(select(stream & (head > 0), head, lanes))
        with f.repeat(lambda: done.value < tile.columns):
            j = done.value
            count = minimum(step.value, tile.columns - j)
            codes_at, out_at = source_row + j * source_step, out_row + j * out_step
            for offset in range(0, lanes * recipe.source.itemsize, 64):
                (codes_at + (_PREFETCH_AHEAD + offset)).prefetch()
            codes = memory.load(codes_at, code_type(recipe.source)[lanes], source_step, count)
            random = None
            if recipe.rounding.mode == "stochastic":
                offsets = f.vector(I64, range(lanes)) * index_step
                random = noise((offsets + (index_row + j * index_step)).to(U64), key)
            result = _convert(target, recipe, codes, count, scratch + 4 * j, random, lost)
            streamed = stream & count.eq(lanes)
            with f.when(streamed):
                out_at.stream(result)
            with f.when(~streamed):
                memory.store(out_at, result, out_step, count)
            done.value, step.value = j + count, f.value(lanes, I64)
    f.exit(lost.value)


def _lanes(target: Target, recipe: _Recipe) -> int:
    """Enough to fill a register with the narrowest codes, or two on the slower paths."""
    narrowest = min(recipe.source.itemsize, recipe.out.itemsize, 2)
    quick = recipe.rounding.mode == "nearest" and recipe.source.itemsize < 8 > recipe.out.itemsize
    return target.vector_bits // (8 * narrowest if quick else 16)


def prepare(call: Cast, target: Target) -> Runner:
    shape, source, out = call.source.shape, call.source, call.out
    nothing = (0,) * len(shape)
    index = contiguous(UINT8, shape).strides if call.rounding.mode == "stochastic" else nothing
    if call.scales:
        grid = call.scales.grid.strides
        walk = block_walk(shape, [source.strides, out.strides, grid, index], call.scales.block)
        tiling = walk.tiling(source.dtype.itemsize, _SCALED_COLUMNS)
    else:
        walk = plain_walk(shape, [source.strides, out.strides, nothing, index])
        tiling = walk.tiling(source.dtype.itemsize)
    source_strides, out_strides, grid, index = walk.strides
    dense = out_strides[-1] == out.dtype.itemsize and tiling.tile[1] >= _SCALED_COLUMNS
    plan = _Plan.pack(
        source=strides_of(source_strides),
        out=strides_of(out_strides),
        index=strides_of(index),
        grid=scales.grid_of(grid, walk.block),
        stream=dense and out.size * out.dtype.itemsize >= _STREAM_FROM,
    )
    recipe = _Recipe(
        source.dtype, out.dtype, call.rounding, bool(call.scales), call.divide, call.via, call.store
    )
    launch = Launch(
        cast(target, recipe),
        plan + tiling.pack(),
        tiling.tasks,
        threads_for(0.15 * source.size),
        scratch_size=4 * (_SCALED_COLUMNS + 64),
    )

    def run(source: Buffer, out: Buffer, grid: Buffer | None, key: int) -> bool:
        pack = _Arguments.layout.pack
        return bool(launch(pack(source.address, out.address, grid.address if grid else 0, key)))

    return run


KERNELS = tiers.kernels(prepare)
