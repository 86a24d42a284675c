"""Attention and its gradients, in tiles.

A task holds a panel of positions across the lanes, transposed once, and streams the other side past
it in rows. So nothing else is transposed, and a softmax needs no horizontal step. The panel is of
queries for the result and for their gradient, and of keys for the other two gradients: no two tasks
then add to one place, and threads change no bit.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fewbits.backends.cpu import memory
from fewbits.backends.cpu.attention.task import BLOCK, AttentionTask, AttentionVariant
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value, Variable
from fewbits.backends.cpu.jit.scheduler import exit_if_cancelled
from fewbits.backends.shared.attention import HIDDEN, base_of, biased, inverse, marked
from fewbits.backends.shared.types import F32, I64
from fewbits.backends.shared.values import maximum, minimum


class _HeldPanel(AttentionTask):
    def __init__(
        self, f: Function, target: Target, recipe: AttentionVariant, of_keys: bool = False
    ) -> None:
        super().__init__(f, target, recipe)
        self.of_keys, self.type, self.line = of_keys, F32[self.lanes], 4 * self.lanes
        self.head, self.first, self.count = self.tile.row, self.tile.column, self.tile.columns
        self.is_biased, self.ones = f.variable(0), f.stack(self.type)
        self.ones.store(f.value(1, self.type))

    def size(self, name: str) -> Value:
        """The bytes of a panel of that array's columns."""
        return self.matrix[name].pitch * self.lanes

    def gather(self, name: str, area: str) -> None:
        f, staged, matrix, panel = self.f, self.area["near"], self.matrix[name], self.area[area]
        self.stage(name, self.head, self.first, self.count, staged)
        with f.loop(0, matrix.width) as d:
            (panel + d * self.line).store(f.value(0, self.type))
            with f.loop(0, self.count) as r:
                (panel + (d * self.line + 4 * r)).store(
                    (staged + (r * matrix.pitch + 4 * d)).load(F32)
                )

    def scatter(self, name: str, area: str, factors: Value | None = None) -> None:
        f, staged, matrix = self.f, self.area["near"], self.matrix[name]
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
        f, given, last = self.f, self.given, self.first + self.count - 1
        start, stop = self.visible_keys(self.first, last)
        if self.of_keys:
            start, stop = (
                maximum(self.first - given.high, 0),
                minimum(last - given.low + 1, given.queries),
            )
        with f.loop(start, stop, BLOCK) as top:
            exit_if_cancelled(self.job)
            rows, shows = minimum(stop - top, BLOCK), f.variable(1)
            least, most = top - last, top + rows - 1 - self.first
            least, most = (-most, -least) if self.of_keys else (least, most)
            cut = (least < given.low) | (most > given.high) | (self.count < self.lanes)
            self.is_biased.value = (cut | bool(self.recipe.mask)).to(I64)
            with f.when(self.is_biased.value.ne(0)):
                shows.value = f.value(0, I64)
                with f.loop(0, rows) as r:
                    bias = self.bias(head, *self.position(top + r), self.count, self.of_keys)
                    (self.area["bias"] + r * self.line).store(bias)
                    shows.value |= self.anywhere(bias.ne(HIDDEN)).to(I64)
            with f.when(shows.value.ne(0)):
                yield top, rows

    def across(self, name: str, staged: str, panel: str, rows: Value, out: str) -> None:
        """Each staged row's dot products with a panel."""
        matrix, area, line = self.matrix[name], self.area, self.line
        self.given.product.call(
            area[staged],
            matrix.pitch,
            4,
            area[panel],
            line,
            area[out],
            line,
            rows,
            matrix.width,
            self.null,
        )

    def accumulate(
        self,
        product: Value,
        name: str,
        staged: str,
        weights: str,
        rows: Value,
        sums: str,
        keep: Value,
    ) -> None:
        """Add the staged rows, by their weights, to a panel."""
        matrix, area, line = self.matrix[name], self.area, self.line
        product.call(
            area[staged],
            4,
            matrix.pitch,
            area[weights],
            line,
            area[sums],
            line,
            matrix.width,
            rows,
            keep,
        )

    def scores(self, r: Value) -> tuple[Value, Value]:
        """A row's, without the bias and with it."""
        plain = self.scoring.scores((self.area["scores"] + r * self.line).load(self.type))
        scores = Variable(plain)
        with self.f.when(self.is_biased.value.ne(0)):
            scores.value = biased(plain, (self.area["bias"] + r * self.line).load(self.type))
        return plain, scores.value

    def put(self, at: Value, scores: Value, values: Value) -> None:
        at.store(values)
        with self.f.when(self.is_biased.value.ne(0)):
            at.store(marked(scores, values))

    def statistic(self, name: str, column: int, head: Value, streamed: Value) -> Value:
        if self.of_keys:
            return self.at(name, head, streamed, column).load(F32)
        return memory.load(
            self.at(name, head, self.first, column), self.type, self.matrix[name].row, self.count
        )

    def statistics(self, head: Value, streamed: Value) -> tuple[Value, Value, Value]:
        peaks, totals = (self.statistic("statistics", i, head, streamed) for i in (0, 1))
        return base_of(peaks), inverse(totals), self.statistic("delta", 0, head, streamed)

    def differentiate(self, head: Value, top: Value, rows: Value) -> None:
        """Turn the scores into weights, and the weights' gradients into the products'."""
        own = None if self.of_keys else self.statistics(head, top)
        with self.f.loop(0, rows) as r:
            base, share, delta = own or self.statistics(head, top + r)
            (plain, scores), at = self.scores(r), r * self.line
            drop = self.dropped(head, *self.position(top + r), self.of_keys)
            weights, upstream = (
                self.decay(scores - base) * share,
                drop((self.area["upstream"] + at).load(self.type)),
            )
            self.put(
                self.area["upstream"] + at,
                scores,
                self.scoring.gradient(plain, weights, upstream, delta),
            )
            self.put(self.area["scores"] + at, scores, drop(weights))


@routine
def forward(f: Function, target: Target, recipe: AttentionVariant) -> None:
    t = _HeldPanel(f, target, recipe)
    peaks, totals, keep = f.variable(0, t.type), f.variable(0, t.type), f.stack(t.type)
    t.gather("q", "panel")
    with t.attempts([(t.area["sums"], t.size("out"))]) as product:
        peaks.value, totals.value = f.value(HIDDEN, t.type), f.value(0, t.type)
        with t.blocks(t.head) as (top, rows):
            t.stage("k", 0, top, rows, t.area["near"])
            t.across("k", "near", "panel", rows, "scores")
            before = peaks.value
            with f.loop(0, rows) as r:
                (t.area["scores"] + r * t.line).store(scores := t.scores(r)[1])
                peaks.value = maximum(peaks.value, scores)
            base, added = base_of(peaks.value), f.variable(0, t.type)
            with f.loop(0, rows) as r:
                scores = (at := t.area["scores"] + r * t.line).load(t.type)
                added.value += (weights := t.decay(scores - base))
                t.put(at, scores, t.dropped(t.head, t.first, top + r, False)(weights))
            keep.store(fade := t.decay(before - base))
            totals.value = totals.value * fade + added.value
            t.stage("v", 0, top, rows, t.area["near"])
            t.accumulate(product, "v", "near", "scores", rows, "sums", keep)
    t.scatter("out", "sums", inverse(totals.value))
    for i, values in enumerate((peaks, totals)):
        memory.store(
            t.at("statistics", t.head, t.first, i),
            values.value,
            t.matrix["statistics"].row,
            t.count,
        )


@routine
def query_gradient(f: Function, target: Target, recipe: AttentionVariant) -> None:
    t = _HeldPanel(f, target, recipe)
    t.gather("q", "panel")
    t.gather("out", "other_panel")
    with t.attempts([(t.area["sums"], t.size("q"))]) as product, t.blocks(t.head) as (top, rows):
        t.stage("k", 0, top, rows, t.area["near"])
        t.stage("v", 0, top, rows, t.area["far"])
        t.across("k", "near", "panel", rows, "scores")
        t.across("v", "far", "other_panel", rows, "upstream")
        t.differentiate(t.head, top, rows)
        t.accumulate(product, "k", "near", "upstream", rows, "sums", t.ones)
    t.scatter("d_q", "sums", t.scoring.scale)


@routine
def key_gradients(f: Function, target: Target, recipe: AttentionVariant) -> None:
    t = _HeldPanel(f, target, recipe, of_keys=True)
    t.gather("k", "panel")
    t.gather("v", "other_panel")
    sums = [(t.area["sums"], t.size("k")), (t.area["other_sums"], t.size("v"))]
    with (
        t.attempts(sums) as product,
        f.loop(0, t.given.group) as head,
        t.blocks(head) as (top, rows),
    ):
        t.stage("q", head, top, rows, t.area["near"])
        t.stage("out", head, top, rows, t.area["far"])
        t.across("q", "near", "panel", rows, "scores")
        t.across("out", "far", "other_panel", rows, "upstream")
        t.differentiate(head, top, rows)
        t.accumulate(product, "q", "near", "upstream", rows, "sums", t.ones)
        t.accumulate(product, "out", "far", "scores", rows, "other_sums", t.ones)
    t.scatter("d_k", "sums", t.scoring.scale)
    t.scatter("d_v", "other_sums")
