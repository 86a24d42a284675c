"""Attention and its gradients, in tiles, with FlashAttention's running row max and row sum.

A task holds a panel of positions, one per lane, transposed once, and streams the other side past it
in rows. So nothing else is transposed, and the softmax never reduces within a vector. The panel
holds queries for the result and for dQ, and keys for dK and dV. No two tasks then add to the same
place, so the bits do not depend on the number of threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fewbits.backends.cpu import memory
from fewbits.backends.cpu.attention.task import BLOCK, AttentionTask, AttentionVariant
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable, shuffle
from fewbits.backends.cpu.jit.scheduler import exit_if_cancelled
from fewbits.backends.shared.attention import HIDDEN, base_of, biased, inverse, marked
from fewbits.backends.shared.types import F32, I64, U16, U32
from fewbits.backends.shared.values import maximum, minimum


class _PanelTask(AttentionTask):
    """A task that holds a panel of queries, or of keys, with one position in each lane."""

    def __init__(self, f: Function, target: Target, variant: AttentionVariant, of_keys: bool):
        super().__init__(f, target, variant)
        self.of_keys, self.type, self.line = of_keys, F32[self.lanes], 4 * self.lanes
        self.head, self.first, self.count = self.tile.row, self.tile.column, self.tile.columns
        self.is_biased, self.ones = f.variable(0), f.stack(self.type)
        self.ones.store(f.value(1, self.type))

    def size(self, name: str) -> Value:
        """The bytes of a panel of that array's columns."""
        return self.matrix[name].pitch * self.lanes

    def gather(self, name: str, area: str) -> None:
        """Transpose this task's rows of an array into a panel."""
        f, staged, matrix, panel = self.f, self.area["rows"], self.matrix[name], self.area[area]
        self.stage(name, self.head, self.first, self.count, staged)
        with f.loop(0, matrix.width) as d:
            (panel + d * self.line).store(f.value(0, self.type))
            with f.loop(0, self.count) as r:
                at = panel + (d * self.line + 4 * r)
                at.store((staged + (r * matrix.pitch + 4 * d)).load(F32))
        if self.variant.in_pairs:
            with f.loop(0, matrix.width, 2) as d:
                even, odd = ((panel + (d + i) * self.line).load(U32[self.lanes]) for i in (0, 1))
                (panel + (d >> 1) * self.line).store(even >> 16 | odd)

    def scatter(self, name: str, area: str, factors: Value | None = None) -> None:
        """Multiply a panel by `factors`, and transpose it into this task's rows of an array."""
        f, staged, matrix = self.f, self.area["rows"], self.matrix[name]
        with f.loop(0, matrix.width) as d:
            line = self.area[area] + d * self.line
            if factors is not None:
                line.store(line.load(self.type) * factors)
            with f.loop(0, self.count) as r:
                (staged + (r * matrix.pitch + 4 * d)).store((line + 4 * r).load(F32))
        self.emit(name, self.head, self.first, self.count, staged)

    def position(self, streamed: Value) -> tuple[Value, Value]:
        """The query and the key of the first lane."""
        return (streamed, self.first) if self.of_keys else (self.first, streamed)

    @contextmanager
    def blocks(self, head: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over the other side's blocks that are not wholly hidden: (first row, rows)."""
        f, args, last = self.f, self.args, self.first + self.count - 1
        start, stop = self.visible_keys(self.first, last)
        if self.of_keys:
            start = maximum(self.first - args.high, 0)
            stop = minimum(last - args.low + 1, args.queries)
        with f.loop(start, stop, BLOCK) as top:
            exit_if_cancelled(self.job)
            rows, visible = minimum(stop - top, BLOCK), f.variable(1)
            least, most = top - last, top + rows - 1 - self.first
            least, most = (-most, -least) if self.of_keys else (least, most)
            cut = (least < args.low) | (most > args.high) | (self.count < self.lanes)
            self.is_biased.value = (cut | bool(self.variant.mask)).to(I64)
            with f.when(self.is_biased.value.ne(0)):
                visible.value = f.value(0, I64)
                with f.loop(0, rows) as r:
                    bias = self.bias(head, *self.position(top + r), self.count, self.of_keys)
                    (self.area["bias"] + r * self.line).store(bias)
                    visible.value |= self.anywhere(bias.ne(HIDDEN)).to(I64)
            with f.when(visible.value.ne(0)):
                yield top, rows

    def dots(self, name: str, staged: str, panel: str, rows: Value, out: str) -> None:
        """Write the dot products of each staged row with a panel."""
        product, matrix = self.args.product, self.matrix[name]
        if self.variant.in_pairs:
            spare, pitch = self.area["spare"], matrix.pitch >> 1
            with self.f.loop(0, rows * pitch, 64) as at:
                halves = (self.area[staged] + 2 * at).load(U16[64])
                (spare + at).store(shuffle(halves, halves, range(1, 64, 2)))
            areas = self.area[panel], self.area[out]
            self.args.pair_product.call(spare, pitch, *areas, rows, matrix.width >> 1)
            return
        a, b = (self.area[staged], matrix.pitch, 4), (self.area[panel], self.line)
        product.call(*a, *b, self.area[out], self.line, rows, matrix.width, self.zero)

    def accumulate(
        self, product: Value, name: str, areas: tuple[str, str, str], rows: Value, rescale: Value
    ) -> None:
        """`sums = rescale * sums + staged.T @ weights`, given the names of those three areas."""
        matrix, (sums, staged, weights) = self.matrix[name], (self.area[area] for area in areas)
        a, b = (staged, 4, matrix.pitch), (weights, self.line)
        product.call(*a, *b, sums, self.line, matrix.width, rows, rescale)

    def scores(self, r: Value) -> tuple[Value, Value]:
        """Row `r` of the tile's scores, without the bias and with it."""
        plain = self.scoring.scores((self.area["scores"] + r * self.line).load(self.type))
        scores = Variable(plain)
        with self.f.when(self.is_biased.value.ne(0)):
            scores.value = biased(plain, (self.area["bias"] + r * self.line).load(self.type))
        return plain, scores.value

    def put(self, at: Value, scores: Value, values: Value) -> None:
        """Store `values`, with -0 where the score is hidden, for the careful product to skip."""
        at.store(values)
        with self.f.when(self.is_biased.value.ne(0)):
            at.store(marked(scores, values))

    def statistic(self, name: str, column: int, head: Value, streamed: Value) -> Value:
        if self.of_keys:
            return self.at(name, head, streamed, column).load(F32)
        at = self.at(name, head, self.first, column)
        return memory.load(at, self.type, self.matrix[name].row, self.count)

    def statistics(self, head: Value, streamed: Value) -> tuple[Value, Value, Value]:
        row_max, row_sum = (self.statistic("statistics", i, head, streamed) for i in (0, 1))
        return base_of(row_max), inverse(row_sum), self.statistic("delta", 0, head, streamed)

    def differentiate(self, head: Value, top: Value, rows: Value) -> None:
        """Turn "scores" into the softmax weights P, and "upstream" from dP into dS."""
        own = None if self.of_keys else self.statistics(head, top)
        with self.f.loop(0, rows) as r:
            base, share, delta = own or self.statistics(head, top + r)
            (plain, scores), at = self.scores(r), r * self.line
            drop = self.dropout(head, *self.position(top + r), self.of_keys)
            weights = self.decay(scores - base) * share
            upstream = drop((self.area["upstream"] + at).load(self.type))
            out = self.area["upstream"] + at
            self.put(out, scores, self.scoring.gradient(plain, weights, upstream, delta))
            self.put(self.area["scores"] + at, scores, drop(weights))


@routine
def forward(f: Function, target: Target, variant: AttentionVariant) -> None:
    t = _PanelTask(f, target, variant, of_keys=False)
    row_max, row_sum, rescale = f.variable(0, t.type), f.variable(0, t.type), f.stack(t.type)
    t.gather("q", "panel")
    with t.attempts([(t.area["sums"], t.size("out"))]) as product:
        row_max.value, row_sum.value = f.value(HIDDEN, t.type), f.value(0, t.type)
        with t.blocks(t.head) as (top, rows):
            t.stage("k", 0, top, rows, t.area["rows"])
            t.dots("k", "rows", "panel", rows, "scores")
            before = row_max.value
            with f.loop(0, rows) as r:
                (t.area["scores"] + r * t.line).store(scores := t.scores(r)[1])
                row_max.value = maximum(row_max.value, scores)
            base, added = base_of(row_max.value), f.variable(0, t.type)
            with f.loop(0, rows) as r:
                scores = (at := t.area["scores"] + r * t.line).load(t.type)
                added.value += (weights := t.decay(scores - base))
                t.put(at, scores, t.dropout(t.head, t.first, top + r, False)(weights))
            rescale.store(correction := t.decay(before - base))
            row_sum.value = row_sum.value * correction + added.value
            t.stage("v", 0, top, rows, t.area["rows"])
            t.accumulate(product, "v", ("sums", "rows", "scores"), rows, rescale)
    t.scatter("out", "sums", inverse(row_sum.value))
    for i, values in enumerate((row_max, row_sum)):
        at = t.at("statistics", t.head, t.first, i)
        memory.store(at, values.value, t.matrix["statistics"].row, t.count)


@routine
def query_gradient(f: Function, target: Target, variant: AttentionVariant) -> None:
    t = _PanelTask(f, target, variant, of_keys=False)
    t.gather("q", "panel")
    t.gather("out", "other_panel")
    with t.attempts([(t.area["sums"], t.size("q"))]) as product, t.blocks(t.head) as (top, rows):
        t.stage("k", 0, top, rows, t.area["rows"])
        t.stage("v", 0, top, rows, t.area["other_rows"])
        t.dots("k", "rows", "panel", rows, "scores")
        t.dots("v", "other_rows", "other_panel", rows, "upstream")
        t.differentiate(t.head, top, rows)
        t.accumulate(product, "k", ("sums", "rows", "upstream"), rows, t.ones)
    t.scatter("d_q", "sums", t.scoring.scale)


@routine
def key_gradients(f: Function, target: Target, variant: AttentionVariant) -> None:
    t = _PanelTask(f, target, variant, of_keys=True)
    t.gather("k", "panel")
    t.gather("v", "other_panel")
    sums = [(t.area["sums"], t.size("k")), (t.area["other_sums"], t.size("v"))]
    with (
        t.attempts(sums) as product,
        f.loop(0, t.args.group) as head,
        t.blocks(head) as (top, rows),
    ):
        t.stage("q", head, top, rows, t.area["rows"])
        t.stage("out", head, top, rows, t.area["other_rows"])
        t.dots("q", "rows", "panel", rows, "scores")
        t.dots("out", "other_rows", "other_panel", rows, "upstream")
        t.differentiate(head, top, rows)
        t.accumulate(product, "q", ("sums", "rows", "upstream"), rows, t.ones)
        t.accumulate(product, "out", ("other_sums", "other_rows", "scores"), rows, t.ones)
    t.scatter("d_k", "sums", t.scoring.scale)
    t.scatter("d_v", "other_sums")
