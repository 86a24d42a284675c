"""Flash attention and its gradients, with operands in 16 bits or widened to float32.

A tile's rows are the queries of all the heads that share a key head, so decoding reads each key
once. The gradients of k and v have a program of their own, so that none needs an atomic add.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from operator import or_
from typing import NamedTuple

from fewbits.arrays.buffers import Spec
from fewbits.arrays.devices import BF16_MATRIX, FP4_MATRIX, TRITON_MATRIX, Gpu
from fewbits.arrays.operands import Operand
from fewbits.backends.gpu import launch, memory
from fewbits.backends.gpu.isa import TYPES, GpuIsa
from fewbits.backends.gpu.language import Program, Tile, TileVariable, dot
from fewbits.backends.gpu.launch import GpuLaunch
from fewbits.backends.gpu.matmul.product import GpuOperand
from fewbits.backends.gpu.matmul.tiles import folds_exactly
from fewbits.backends.gpu.memory import Span, Strided, Window, strided
from fewbits.backends.shared.attention import HIDDEN, Scoring, base_of, bias_of, biased, inverse
from fewbits.backends.shared.decode import decode
from fewbits.backends.shared.encode import encode, noise
from fewbits.backends.shared.exact import is_finite
from fewbits.backends.shared.types import F32, F64, I32, I64, U32, U64
from fewbits.backends.shared.values import maximum, minimum, select
from fewbits.formats.dtypes import BFLOAT16, FLOAT32, DType, Format, holds
from fewbits.formats.rounding import for_store
from fewbits.plan.calls import Attention
from fewbits.plan.dispatch import Kernel
from fewbits.plan.launches import Commands

_MAX_HEAD_DIM = 256


class AttentionTiling(NamedTuple):
    operands: Format
    rows: int
    keys: int
    warps: int

    def __str__(self) -> str:
        return f"online softmax on {self.operands} operands, in tiles of {self.rows} x {self.keys}"


def _width(spec: Spec) -> int:
    return max(memory.next_power_of_2(spec.shape[-1]), 16)


def _tiling(call: Attention, gpu: Gpu, fmt: Format) -> AttentionTiling:
    """The sizes follow from registers and shared memory. None was timed."""
    width, rows = max(_width(call.q), _width(call.out)), math.prod(call.q.shape[-3:-1])
    if fmt == FLOAT32:
        return AttentionTiling(fmt, 16, 16, 4 if width <= 64 else 8)
    if call.gradients:  # which hold two more tiles, and two sums
        side = 32 if width <= 128 else 16
        return AttentionTiling(fmt, side, side, 8 if width > 64 else 4)
    # From Hopper on, the matrix unit reads the keys and values from shared memory.
    large_smem = gpu.shared_bytes > 200 << 10 and not (call.dropout or call.softcap)
    most, keys = (32, 32) if width > 128 else (128, 64) if large_smem else (64, 32)
    if gpu.runtime == "hip" and gpu.warp == 32:  # Radeon's unit holds each operand twice
        keys = 16
    if gpu.runtime == "cuda" and FP4_MATRIX in gpu.features and gpu.shared_bytes > 200 << 10:
        most = 32  # with more, Blackwell's tensor memory is used, and Triton 3.6 crashes on this
    rows = min(most, max(memory.next_power_of_2(rows), 16))
    return AttentionTiling(fmt, rows, keys, 8 if rows * max(width, keys) >= 8192 else 4)


class _Rows(NamedTuple):
    """A tile of queries. Each field is a column, with an entry for each query."""

    head: Tile
    position: Tile
    inside: Tile


def _any(mask: Tile) -> Tile:
    return mask.to(I32).max() > 0


class _AttentionProgram:
    """A program being written, with the pieces that the forward and backward passes share."""

    def __init__(
        self, name: str, call: Attention, gpu: Gpu, tiling: AttentionTiling, tiles: int
    ) -> None:
        arrays = (call.q, call.k.codes, call.v.codes, call.mask, call.out, *call.gradients)
        extent = memory.extent_of(*arrays, *(grid.spec for grid in (*call.k.grids, *call.v.grids)))
        self.f = f = Program(name, gpu, extent, tiling.warps, stages=2)
        self.call, self.tiling, self.isa = call, tiling, GpuIsa(gpu)
        counts = [*call.q.shape[:-3], tiles]
        f.count = math.prod(counts)
        *self.batch, self.number = memory.unravel(f.program_id(), counts)
        self.low, self.high = map(f.unhinted, call.band)
        self.queries = f.unhinted(call.q.shape[-2])
        cap = f.argument("softcap", F64).to(F32) if call.softcap else None
        self.scoring = Scoring(self.isa, f.argument("scale", F64).to(F32), cap)

    def rows(self, number: Tile, head: Tile | None = None) -> _Rows:
        """A tile of one head's queries or, by default, of the whole group's."""
        index = (number * self.tiling.rows + self.f.range(self.tiling.rows)).with_axis(1)
        if head is not None:
            return _Rows(head, index, index < self.queries)
        count = self.f.unhinted(math.prod(self.call.q.shape[-3:-1]))
        return _Rows(index // self.queries, index % self.queries, index < count)

    def _place(self, array: Strided, rows: _Rows, columns: Span) -> tuple[list[Tile], Tile]:
        within = columns.mask(indices := columns.indices(1))
        offsets = array.offsets([*self.batch, rows.head, rows.position, indices])
        return offsets, rows.inside if within is None else rows.inside & within

    def columns(self, spec: Spec, only: int | None = None) -> Span:
        width, length = _width(spec) if only is None else 1, spec.shape[-1]
        return Span(self.number.constant(only or 0), width, length, short=not length)

    def load(self, name: str, spec: Spec, rows: _Rows, columns: Span) -> Tile:
        array = strided(self.f, name, spec)
        return array.pointer.load(*self._place(array, rows, columns))

    def statistic(self, name: str, spec: Spec, rows: _Rows, column: int) -> Tile:
        return self.load(name, spec, rows, self.columns(spec, column)).view(F32)

    def store(
        self, name: str, spec: Spec, rows: _Rows, values: Tile, only: int | None = None
    ) -> None:
        array = strided(self.f, name, spec)
        offsets, mask = self._place(array, rows, self.columns(spec, only))
        array.pointer.store(offsets, self.narrowed(values, spec.dtype), mask)

    def narrowed(self, values: Tile, dtype: DType) -> Tile:
        return encode(self.isa, values, dtype, for_store(dtype))

    def operand(self, name: str, spec: Spec, rows: _Rows) -> Tile:
        codes, fmt = self.load(name, spec, rows, self.columns(spec)), self.tiling.operands
        if spec.dtype == fmt:
            return codes.view(TYPES[fmt])
        return self.isa.exactly(decode(self.isa, codes, spec.dtype, FLOAT32), fmt)

    def keys(self, number: Tile) -> Span:
        return Span(number, self.tiling.keys, self.call.keys, varies=True)

    def window(self, spec: Spec, keys: Span) -> Window:
        return Window((*self.batch, self.number.constant(0)), keys, self.columns(spec))

    def load_kv(self, name: str, operand: Operand, keys: Span) -> tuple[Tile, Tile | None]:
        """A tile of keys or values, and any scale of each that has yet to be applied."""
        side, fmt = GpuOperand(name, operand), self.tiling.operands
        window = self.window(operand.codes, keys)
        if operand.codes.dtype == fmt and not operand.scales:
            return side.codes(window, TYPES[fmt]), None
        scales = side.remaining_scale(window)
        values = self.isa.exactly(side.values(window, FLOAT32, bool(side.block)), fmt)
        return values, None if scales is None else scales.transposed()

    def dot_rows(self, a: Tile, b: Tile, scales: Tile | None) -> Tile:
        products = dot(a, b, self.f.zeros(F32, a.shape[0], b.shape[0]))
        return products if scales is None else products * scales

    def accumulate(self, sums: Tile, weights: Tile, visible: Tile | None, rows: Tile) -> Tile:
        """`sums + weights @ rows`. With `visible`, a hidden infinity or NaN cannot reach a sum."""
        fmt = self.tiling.operands
        if visible is not None:
            bad = ~is_finite(values := rows.to(F32))
            finite, flags = select(bad, 0.0, values), bad.to(F32)
            rows, flags = self.isa.exactly(finite, fmt), self.isa.exactly(flags, fmt)
            hits = self.dot_rows(self.isa.exactly(visible.to(F32), fmt), flags.transposed(), None)
            sums = select(hits > 0.0, math.nan, sums)
        rounded = self.narrowed(weights, fmt).view(TYPES[fmt])
        return dot(rounded, rows.transposed(), sums)

    def bias(self, rows: _Rows, keys: Span) -> Tile:
        """What is added to the scores: the mask, and HIDDEN outside the band or the arrays."""
        j, mask = keys.indices(1), self.call.mask
        distance, bias = j - rows.position, self.f.zeros(F32, self.tiling.rows, keys.count)
        inside = (distance >= self.low) & (distance <= self.high) & rows.inside
        if mask:
            bias = bias_of(self.isa, self.load("mask", mask, rows, keys), mask.dtype)
        return select(inside & (j < self.f.unhinted(self.call.keys)), bias, HIDDEN)

    def dropout(self, rows: _Rows, keys: Span) -> Callable[[Tile], Tile]:
        if not self.call.dropout:
            return lambda values: values
        f, places = self.f, [*self.batch, rows.head, rows.position, keys.indices(1)]
        *batch, _, group, length, _ = self.call.q.shape
        index, lengths = f.constant(0, I64), (*batch, group, length, self.call.keys)
        for place, n in zip([*places[: len(batch)], *places[-3:]], lengths, strict=True):
            index = index * f.unhinted(n).to(I64) + place.to(I64)
        kept = noise(index.to(U64), f.argument("key", U64)) >= f.argument("threshold", U64).to(U32)
        return lambda values: values * select(kept, f.argument("boost", F64).to(F32), 0.0)

    @contextmanager
    def visible_keys(self, rows: _Rows) -> Iterator[tuple[Span, Tile]]:
        """Loop over the key tiles of this split that are not wholly hidden, with their bias."""
        f, size = self.f, self.tiling.keys
        signed = (-rows.position, rows.position)  # a minimum is the maximum of the negatives
        minus_first, last = (select(rows.inside, x, -(1 << 30)).max() for x in signed)
        start = self.batch[-1] * (span := f.unhinted(self.call.span))
        stop = minimum(minimum(start + span, f.unhinted(self.call.keys)), last + self.high + 1)
        start = maximum(start, self.low - minus_first) // size
        with f.loop((stop + (size - 1)) // size - start) as i:
            bias = self.bias(rows, keys := self.keys(start + i))
            with self.unless_hidden(bias):
                yield keys, bias

    def unless_hidden(self, bias: Tile) -> AbstractContextManager[None]:
        return self.f.when(_any(bias.ne(HIDDEN))) if self.call.mask else nullcontext()

    def retry_on_nan(self, body: Callable[[bool], list[Tile]]) -> list[Tile]:
        """Run `body`, and again with care if it gives a NaN, which a hidden row may have caused."""
        results = [TileVariable(tile) for tile in body(False)]
        flags = [_any(x.value.ne(x.value)) for x in results]
        with self.f.when(reduce(or_, flags)):
            for result, tile in zip(results, body(True), strict=True):
                result.value = tile
        return [result.value for result in results]

    def differentiate(
        self, rows: _Rows, keys: Span, bias: Tile, q: Tile, d_out: Tile, k: Tile, v: Tile
    ) -> tuple[Tile, Tile]:
        """The softmax weights, recomputed, and the gradient of `q @ k.T`."""
        call = self.call
        assert call.delta
        row_max, row_sum = (self.statistic("statistics", call.statistics, rows, i) for i in (0, 1))
        delta = self.statistic("delta", call.delta, rows, 0)
        plain = self.scoring.scores(self.dot_rows(q, k, None))
        drop, hidden = self.dropout(rows, keys), bias.eq(HIDDEN)
        weights = (biased(plain, bias) - base_of(row_max)).fast_exp() * inverse(row_sum)
        d_weights = drop(self.dot_rows(d_out, v, None))
        gradient = self.scoring.gradient(plain, weights, d_weights, delta)
        return select(hidden, 0.0, drop(weights)), select(hidden, 0.0, gradient)


def _query_tiles(call: Attention, tiling: AttentionTiling) -> int:
    return -(-math.prod(call.q.shape[-3:-1]) // tiling.rows)


def _forward(call: Attention, gpu: Gpu, tiling: AttentionTiling) -> Program:
    p = _AttentionProgram("attention", call, gpu, tiling, _query_tiles(call, tiling))
    rows = p.rows(p.number)
    sums, *statistics = p.retry_on_nan(_online_softmax(p, rows))
    p.store("out", call.out, rows, sums * inverse(statistics[1]))
    for i, values in enumerate(statistics):
        p.store("statistics", call.statistics, rows, values, i)
    return p.f


def repair(call: Attention, gpu: Gpu) -> GpuLaunch:
    """Compute again, with care, each tile of a 16-bit result that holds an infinity or a NaN."""
    assert isinstance(call.q.dtype, Format)
    tiling = _tiling(call, gpu, call.q.dtype)
    p = _AttentionProgram("repair", call, gpu, tiling, _query_tiles(call, tiling))
    rows = p.rows(p.number)
    with p.f.when(_any(~is_finite(p.operand("out", call.out, rows).to(F32)))):
        sums, _, row_sum = _online_softmax(p, rows)(True)
        p.store("out", call.out, rows, sums * inverse(row_sum))
    return GpuLaunch.of(p.f, call.home)


def _online_softmax(p: _AttentionProgram, rows: _Rows) -> Callable[[bool], list[Tile]]:
    """A function that writes the loop over the keys, giving the sums and the two statistics."""
    f, call, tiling = p.f, p.call, p.tiling
    q = p.operand("q", call.q, rows)

    def body(careful: bool) -> list[Tile]:
        sums = TileVariable(f.zeros(F32, tiling.rows, _width(call.out)))
        row_sum = TileVariable(f.zeros(F32, tiling.rows, 1))
        row_max = TileVariable(row_sum.value + HIDDEN)
        with p.visible_keys(rows) as (keys, bias):
            scores = biased(p.scoring.scores(p.dot_rows(q, *p.load_kv("k", call.k, keys))), bias)
            before = row_max.value
            row_max.value = maximum(before, scores.reduce_rows("max"))
            base = base_of(row_max.value)
            weights, rescale = (scores - base).fast_exp(), (before - base).fast_exp()
            row_sum.value = row_sum.value * rescale + weights.reduce_rows("sum")
            v, scales = p.load_kv("v", call.v, keys)
            visible = bias.ne(HIDDEN) if careful else None
            weights = p.dropout(rows, keys)(weights)
            if scales is None:
                sums.value = p.accumulate(sums.value * rescale, weights, visible, v)
            else:  # v's scales go into the weights, which are normalized so that float16 holds them
                weights = select(bias.eq(HIDDEN), 0.0, weights * scales)
                absmax = abs(weights).reduce_rows("max")
                zeros = f.zeros(F32, *sums.value.shape)
                part = p.accumulate(zeros, weights * inverse(absmax), visible, v)
                sums.value = part.fma(absmax, sums.value * rescale)
        return [sums.value, row_max.value, row_sum.value]

    return body


def _query_gradient(call: Attention, gpu: Gpu, tiling: AttentionTiling) -> Program:
    p = _AttentionProgram("query_gradient", call, gpu, tiling, _query_tiles(call, tiling))
    rows = p.rows(p.number)
    q, d_out = p.operand("q", call.q, rows), p.operand("out", call.out, rows)

    def body(careful: bool) -> list[Tile]:
        sums = TileVariable(p.f.zeros(F32, *q.shape))
        with p.visible_keys(rows) as (keys, bias):
            k, v = p.load_kv("k", call.k, keys)[0], p.load_kv("v", call.v, keys)[0]
            _, gradient = p.differentiate(rows, keys, bias, q, d_out, k, v)
            sums.value = p.accumulate(sums.value, gradient, bias.ne(HIDDEN) if careful else None, k)
        return [sums.value]

    p.store("d_q", call.gradients[0], rows, p.retry_on_nan(body)[0] * p.scoring.scale)
    return p.f


def _key_gradients(call: Attention, gpu: Gpu, tiling: AttentionTiling) -> Program:
    p = _AttentionProgram("key_gradients", call, gpu, tiling, -(-call.keys // tiling.keys))
    f, keys, first = p.f, p.keys(p.number), p.number * tiling.keys
    k, v = p.load_kv("k", call.k, keys)[0], p.load_kv("v", call.v, keys)[0]
    start = maximum(first - p.high, 0) // tiling.rows
    stop = minimum(first + tiling.keys - p.low, p.queries)

    def body(careful: bool) -> list[Tile]:
        d_k, d_v = (TileVariable(f.zeros(F32, *x.shape)) for x in (k, v))
        with (
            f.loop(f.unhinted(call.q.shape[-3])) as head,
            f.loop((stop + (tiling.rows - 1)) // tiling.rows - start) as i,
        ):
            bias = p.bias(rows := p.rows(start + i, head), keys)
            with p.unless_hidden(bias):
                q, d_out = p.operand("q", call.q, rows), p.operand("out", call.out, rows)
                weights, gradient = p.differentiate(rows, keys, bias, q, d_out, k, v)
                visible = bias.ne(HIDDEN).transposed() if careful else None
                d_k.value = p.accumulate(d_k.value, gradient.transposed(), visible, q)
                d_v.value = p.accumulate(d_v.value, weights.transposed(), visible, d_out)
        return [d_k.value, d_v.value]

    d_k, d_v = p.retry_on_nan(body)
    results = (d_k * p.scoring.scale, d_v)
    for name, spec, sums in zip(("d_k", "d_v"), call.gradients[1:], results, strict=True):
        strided(f, name, spec).store(p.window(spec, keys), p.narrowed(sums, spec.dtype))
    return f


def _prepare(call: Attention, gpu: Gpu, tiling: AttentionTiling) -> Commands:
    makers = (_query_gradient, _key_gradients) if call.gradients else (_forward,)
    programs = (make(call, gpu, tiling) for make in makers)
    return [GpuLaunch.of(f, call.home) for f in programs if f.count]


def _refuses(call: Attention, gpu: Gpu, widens: bool = True) -> list[str]:
    # The gradients stage four float32 tiles at once.
    is_tight = widens and call.gradients and gpu.shared_bytes <= 64 << 10
    widest = _MAX_HEAD_DIM // 2 if is_tight else _MAX_HEAD_DIM
    if max(call.q.shape[-1], call.out.shape[-1]) > widest:
        return [*call.objections(), f"its heads are at most {widest} wide"]
    return call.objections()


def _half_refuses(call: Attention, gpu: Gpu) -> list[str]:
    fmt = call.q.dtype
    if not isinstance(fmt, Format) or fmt.bits != 16:
        return [f"q is {fmt}, which is not narrowed"]
    unit = BF16_MATRIX if fmt == BFLOAT16 else TRITON_MATRIX
    reasons = gpu.lacks(unit) + _refuses(call, gpu, widens=False)
    for side in (GpuOperand("k", call.k), GpuOperand("v", call.v)):
        exact = holds(fmt, side.operand.codes.dtype)
        if not exact or (side.block and not folds_exactly(side, fmt)):
            reasons.append(f"{fmt} does not hold the values of {side.name}")
    return reasons


def _kernel(
    name: str, refuses: Callable[[Attention, Gpu], list[str]], widens: bool
) -> Kernel[Attention]:
    def tiling(call: Attention, gpu: Gpu) -> AttentionTiling:
        assert isinstance(call.q.dtype, Format)
        return _tiling(call, gpu, FLOAT32 if widens else call.q.dtype)

    return launch.kernel(
        name,
        lambda call, gpu: _prepare(call, gpu, tiling(call, gpu)),
        lambda call, gpu: str(tiling(call, gpu)),
        refuses,
    )


KERNELS = [
    _kernel("attention_half", _half_refuses, widens=False),
    _kernel("attention_fma", _refuses, widens=True),
]
