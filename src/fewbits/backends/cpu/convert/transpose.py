"""Strided casts whose two sides run along different axes: patches are transposed in registers."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fewbits.backends.cpu import memory, tiers
from fewbits.backends.cpu.convert import cast
from fewbits.backends.cpu.decode import Vectors
from fewbits.backends.cpu.jit.compiler import Routine, Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, concat, shuffle
from fewbits.backends.cpu.launch import CpuLaunch, launch
from fewbits.backends.cpu.memory import Strides, strides_of
from fewbits.backends.cpu.tiling import TaskTile, Tiling, locate
from fewbits.backends.shared.scaling import Conversion, convert
from fewbits.backends.shared.types import I64, PTR, code_type
from fewbits.backends.shared.values import minimum, select
from fewbits.plan import boxes
from fewbits.plan.blocks import Address
from fewbits.plan.calls import Cast
from fewbits.plan.launches import Commands, bound
from fewbits.plan.walk import LARGE, Axis, merged

_LINE = 64
_TILE_WIDTH, _TILE_SIZE = 512, 1 << 18  # bytes of the result, measured on Zen 5


class _Patch(NamedTuple):
    """The block that is transposed at once, in registers.

    The source is contiguous from row to row, and the result from column to column. Each entry is a
    unit of `run` elements, which are contiguous on both sides.
    """

    conversion: Conversion
    run: int
    rows: int
    columns: int
    one_load: bool  # whether its columns adjoin in the source
    one_store: bool  # whether its rows adjoin in the result


def begin(f: Function) -> tuple[Value, TaskTile, Strides, Strides, Value]:
    """Read what `launch_of` packed: the source, the tile, both sides' strides, and `more`.

    The tile's origins are an offset into the source, and the address of the result.
    """
    arguments, parameters, task, _ = f.parameters(PTR, PTR, I64, PTR)
    reads, writes = Strides(parameters), Strides(parameters + Strides.layout.size)
    tile = locate(writes.end + 8, task, [arguments.load(I64), (arguments + 8).load(PTR)])
    return (arguments + 16).load(PTR), tile, reads, writes, writes.end + (8 + writes.end.load(I64))


def launch_of(
    task: Routine, box: boxes.Box, tiling: Tiling, nanoseconds: float, more: bytes = b""
) -> CpuLaunch:
    """Launch a routine that starts with `begin`. `more` is appended to its parameters."""
    arguments = (struct.pack("=q", box.source), Address("out", box.out), Address("source"))
    packed = tiling.pack()
    parameters = (*map(strides_of, tiling.strides), struct.pack("=q", len(packed)), packed, more)
    return launch(task, tiling.tasks, arguments, parameters, nanoseconds)


def converted(
    target: Target, conversion: Conversion, codes: Value, lost: Variable, count: Value
) -> Value:
    watch = partial(memory.note_nan, lost, count)
    return convert(Vectors(target), conversion, codes, None, None, watch)


def _transposed(vectors: list[Value], patch: _Patch) -> list[Value]:
    """From column-major to row-major, by as few perfect shuffles, or their inverses, as will do."""
    lanes, run = vectors[0].type.lanes, patch.run

    def picks(units: Sequence[int]) -> list[list[int]]:
        flat = [unit * run + i for unit in units for i in range(run)]
        return [flat[i : i + lanes] for i in range(0, len(flat), lanes)]

    count, half = 2 * lanes // run, len(vectors) // 2
    if not half or (patch.rows * patch.columns).bit_count() > 1:  # LLVM finds the steps
        whole = concat((vectors * 2)[: _power_of_two_below(2 * len(vectors) - 1)])
        units = [c * patch.rows + r for r in range(patch.rows) for c in range(patch.columns)]
        return [shuffle(whole, whole, some) for some in picks(units)]
    for _ in range(min(patch.rows, patch.columns).bit_length() - 1):
        if patch.columns <= patch.rows:
            zipped = picks([i // 2 + i % 2 * count // 2 for i in range(count)])
            pairs = zip(vectors[:half], vectors[half:], strict=False)
            vectors = [shuffle(a, b, p) for a, b in pairs for p in zipped]
        else:
            parted = picks([*range(0, count, 2), *range(1, count, 2)])
            neighbours = list(zip(vectors[::2], vectors[1::2], strict=True))
            vectors = [shuffle(a, b, p) for p in parted for a, b in neighbours]
    return vectors


def _recut(vectors: list[Value], lanes: int) -> list[Value]:
    if (group := lanes // vectors[0].type.lanes) >= 1:
        return [concat(vectors[i : i + group]) for i in range(0, len(vectors), group)]
    return [part for vector in vectors for part in vector.split(lanes)]


@routine
def transpose(f: Function, target: Target, patch: _Patch) -> None:
    base, tile, reads, writes, _ = begin(f)
    conversion, lost = patch.conversion, f.variable(0)
    size, itemsize = patch.run * patch.rows * patch.columns, conversion.source.itemsize
    lanes = min(size & -size, max(patch.run, target.vector_bits // 8 // itemsize))
    loaded = lanes if patch.one_load else patch.run * patch.rows
    stored = lanes if patch.one_store else patch.run * patch.columns
    source_row, source_column = reads.row, reads.column
    out_row, out_column = writes.row, writes.column
    load_step = loaded * itemsize if patch.one_load else source_column
    store_step = stored * conversion.out.itemsize if patch.one_store else out_row
    base += tile.origins[0]
    # Each line of the source is used up at once, since a large stride soon evicts it.
    band = patch.rows * (1 if patch.one_load else -(-_LINE // (loaded * itemsize)))
    bottom = tile.row + tile.rows
    with (
        f.loop(tile.row, bottom, band) as top,
        f.loop(tile.column, tile.column + tile.columns, patch.columns) as j,
        f.loop(top, minimum(top + band, bottom), patch.rows) as i,
    ):
        source = base + (i * source_row + j * source_column)
        out = tile.origins[1] + (i * out_row + j * out_column)
        places = [source + k * load_step for k in range(size // loaded)]
        below = band * source_row + (tile.column - j) * source_column
        is_last = j + patch.columns >= tile.column + tile.columns
        to_next = select(is_last, below, patch.columns * source_column)
        for at in places:  # many such lines would crowd each other out of the L1 cache
            (at + to_next).prefetch(1 if len(places) <= 8 else 2)
        vectors = [at.load(code_type(conversion.source)[loaded]) for at in places]
        vectors = _transposed(_recut(vectors, lanes), patch)
        vectors = [converted(target, conversion, x, lost, f.value(lanes, I64)) for x in vectors]
        for k, vector in enumerate(_recut(vectors, stored)):
            (out + k * store_step).store(vector)
            if not patch.one_store:
                (out + k * store_step + _LINE).prefetch(2)
    f.exit(lost.value)


def _power_of_two_below(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def _with_axes(call: Cast, axes: Sequence[Axis]) -> Cast:
    shape = tuple(axis.length for axis in axes)
    source, out = (
        replace(spec, shape=shape, strides=tuple(axis.strides[i] for axis in axes))
        for i, spec in enumerate((call.source, call.out))
    )
    return replace(call, source=source, out=out)


def _choose_patch(call: Cast) -> tuple[_Patch, list[Axis], list[Axis]] | None:
    """A patch, the axes outside its unit (ending with its rows and columns), and those inside."""
    sizes, shape = (call.source.dtype.itemsize, call.out.dtype.itemsize), call.source.shape
    order = sorted(range(len(shape)), key=lambda i: -call.out.strides[i])
    axes, inside = merged(shape, (call.source.strides, call.out.strides), order), []
    if axes and axes[-1].strides == sizes:
        inside = [axes.pop()]
    run = inside[0].length if inside else 1
    unit = run * max(sizes)
    can_store = axes and axes[-1].strides[1] == run * sizes[1]
    if not can_store or run.bit_count() != 1 or unit > 4 * _LINE:
        return None
    across = axes.pop()
    down = next((a for a in axes if a.strides[0] == run * sizes[0]), Axis(1, (0, 0)))
    if down.length == run == 1:
        return None
    rows, columns = (_power_of_two_below(min(a.length, _LINE // unit)) for a in (down, across))
    while rows * columns * unit > (16 if call.source.dtype == call.out.dtype else 8) * _LINE:
        rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
    # A few channels are taken all at once, where they adjoin and the other side fills a line.
    if 1 < columns < across.length < 8 and down.strides[1] == across.length * across.strides[1]:
        columns = across.length if rows * unit == _LINE else columns
    elif 1 < rows < down.length < 8 and across.strides[0] == down.length * down.strides[0]:
        rows = down.length if columns * unit == _LINE else rows
    dense = across.strides[0] == rows * run * sizes[0], down.strides[1] == columns * run * sizes[1]
    patch = _Patch(Conversion.of(call), run, rows, columns, *dense)
    return patch, [*(a for a in axes if a is not down), down, across], inside


def moves(box: boxes.Box, target: Target) -> Commands:
    """Whole patches are transposed. The cast kernel takes the edges, and what has no patches."""

    def plain(call: Cast, source_at: int, out_at: int) -> Commands:
        source, out = Address("source", source_at), Address("out", out_at)
        return bound(cast.prepare(call, target), source=source, out=out)

    if (found := _choose_patch(box.cast)) is None:
        return plain(*box)
    patch, axes, inside = found
    edges: Commands = []
    for i, step in ((-2, patch.rows), (-1, patch.columns)):
        (length, (read, written)), whole = axes[i], axes[i].length // step * step
        if whole < length:
            axes[i] = Axis(length - whole, (read, written))
            edge = _with_axes(box.cast, axes + inside)
            edges += plain(edge, box.source + whole * read, box.out + whole * written)
        axes[i] = Axis(whole, (read, written))
    call, unit = _with_axes(box.cast, axes), patch.run * box.cast.out.dtype.itemsize
    columns = min(axes[-1].length, max(patch.columns, _TILE_WIDTH // unit))
    rows = max(patch.rows, _power_of_two_below(_TILE_SIZE // (unit * columns)))
    tiling = Tiling(call.source.shape, (rows, columns), (call.source.strides, call.out.strides))
    return [*edges, launch_of(transpose(target, patch), box, tiling, 0.1 * box.cast.work)]


def crosses(call: Cast) -> bool:
    """Whether the cast kernel would gather its source, and enough to be worth compiling for."""
    if call.work < LARGE or call.scales or call.rounding.mode == "stochastic":
        return False
    found = _choose_patch(call)
    return found is not None and found[0].run == 1


def prepare(call: Cast, target: Target) -> Commands:
    """The commands for any cast: a transpose where that pays, and otherwise the cast kernel."""
    return moves(boxes.Box(call, 0, 0), target) if crosses(call) else cast.prepare(call, target)


CAST_KERNELS = tiers.kernels(prepare)
