"""The steps of quantizing to a scheme that needs more of a block than its largest magnitude.

Each step but the last reads whole blocks, and chooses some numbers for each. The last is a cast
that divides by them. Most schemes take one such choice. One with super-blocks takes three:

    source ── search ──► the best scale and offset of each block, in float32
                  └── range ──► super_scale and super_offset, which span those of a super-block
    source ── settle ──► the integer scale and offset, near the best, that give the least error

`scale_rule="search"` adds a choice to any scheme: "refine" tries numbers near the stored ones.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from fewbits.arrays.buffers import Spec, clear, contiguous
from fewbits.arrays.operands import Grid, grid_slot
from fewbits.formats.codebooks import Codebook
from fewbits.formats.dtypes import E8M0, FLOAT16, FLOAT32, DType, Format, Integer
from fewbits.formats.elements import span
from fewbits.formats.layout import Shape
from fewbits.formats.schemes import Role, Scheme, shares_bytes
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Cast

_LONGEST_BLOCK = 1 << 15  # values, of which a kernel keeps a vector of blocks at hand


class Sweep(NamedTuple):
    """Candidates for a search. The i-th maps a block onto `reach + i * step` steps of the codes.

    Without an offset, its largest magnitude lands on that value. With one, its range covers that
    many steps, and ends on the highest code if the sweep is `from_top`, or else starts on 0.
    """

    reach: float
    step: float
    candidates: int
    from_top: bool = False


class Round(NamedTuple):
    """Candidates for refining: the best scale so far, times `first + i * step`."""

    first: float
    step: float
    candidates: int


class Method(NamedTuple):
    """How a block's numbers are chosen, and the dtypes that they are stored in.

    "range" puts the block's two ends on the lowest and highest codes or, with only a scale, its
    largest magnitude on the `anchor`. "search" tries the `sweeps`, refits each candidate by least
    squares, and keeps the best; its offsets are never positive. "settle" rounds such a result to
    integers, and tries their neighbours. "refine" tries `rounds` of numbers as they would be
    stored, and keeps those that it was given unless others have less error.
    """

    kind: Literal["range", "search", "settle", "refine"]
    element: DType
    scale: DType
    offset: DType | None = None
    has_zero_point: bool = False
    shares_bytes: bool = False
    is_signed: bool = False  # whether refining may flip a scale's sign

    @property
    def anchor(self) -> float:
        """The end of the element's range that lies further from zero."""
        lowest, highest = span(self.element)
        return lowest if -lowest >= highest else highest

    @property
    def least_scale(self) -> float:
        """What a smaller scale is raised to, unless it is 0, since it would round to that."""
        assert isinstance(self.scale, Format)
        return self.scale.smallest_subnormal

    @property
    def sweeps(self) -> list[Sweep]:
        """The plain choice comes first, and wins ties. More candidates gain under 0.2% in error."""
        lowest, highest = span(self.element)
        plain = Sweep(self.anchor, 0, 1)
        if self.offset:
            return [plain, *(Sweep(highest - 1, 2 / 7, 8, from_top) for from_top in (False, True))]
        if isinstance(self.element, Codebook):  # which need not be symmetric
            step = 0.035 if self.element.bits > 3 else 0.2  # few values do best to clip a lot
            ends = filter(None, (lowest, highest))
            return [plain, *(Sweep(0.825 * end, step * end, 11) for end in ends)]
        first, last = 0.75 * self.anchor, self.anchor * (1 + 1 / abs(self.anchor))
        return [plain, Sweep(first, (last - first) / 19, 20)]

    @property
    def rounds(self) -> list[Round]:
        """A wide sweep and then a fine one. The fewer the codes, the more it pays to clip.

        A float's steps grow with its values, so the largest may do better a whole binade lower.
        """
        if self.scale == E8M0:
            return [Round(0.5, 1.5, 2)]
        least = {2: 0.3, 3: 0.45, 4: 0.65}.get(self.element.bits, 0.85)
        first, last = (0.75, 1.65) if isinstance(self.element, Format) else (least, 1.25)
        step = (last - first) / 23
        return [Round(first, step, 24), Round(1 - 0.7 * step, 0.2 * step, 8)]


@dataclass(frozen=True)
class Choose:
    """Choose the numbers of each block of the array in `slot`. The grids are listed by slot."""

    slot: str
    source: Spec
    method: Method
    writes: dict[str, Grid]
    reads: dict[str, Grid]  # a scale and any offset to start from, then what multiplies each
    weights: Spec | None = None  # in the slot "weights": what multiplies each value's error

    @property
    def block(self) -> tuple[int, ...]:
        """A block's extents, cut down to the array's."""
        block = next(iter(self.writes.values())).block
        return tuple(map(min, block, self.source.shape))

    def along_rows(self) -> Choose:
        """The same choice on an array of rank 2 or more, turned if its blocks are columns."""
        rank = max(2, len(self.source.shape))
        turns = ((1, 1, *self.block)[-2]) > 1

        def spec(x: Spec) -> Spec:
            x = x.broadcast_to((1, 1, *x.shape)[-rank:])
            return x.transposed() if turns else x

        def grid(x: Grid) -> Grid:
            *batch, rows, columns = (1, 1, *x.block)[-rank:]
            block = (*batch, columns, rows) if turns else (*batch, rows, columns)
            return Grid(x.role, spec(x.spec), block)

        writes, reads = (
            {k: grid(x) for k, x in each.items()} for each in (self.writes, self.reads)
        )
        weights = self.weights and spec(self.weights)
        return replace(self, source=spec(self.source), writes=writes, reads=reads, weights=weights)


@dataclass(frozen=True)
class Fitting:
    """Slots: source, out, key, and one for each grid. The plan adds its `temporaries`."""

    choices: tuple[Choose, ...]
    temporaries: dict[str, Spec]
    encode: Cast
    results: dict[str, Spec]  # the arrays that hold the codes and the grids, by slot

    @property
    def home(self) -> Spec:
        return self.encode.source

    @property
    def work(self) -> int:
        return self.encode.work

    @property
    def writes(self) -> list[str]:
        return list(self.results)

    def objections(self) -> list[str]:
        """Why a kernel that gives each block a lane would refuse it."""
        *outer, length = self.choices[0].along_rows().block if self.choices else (1, 1)
        if max(outer) > 1:
            return ["its blocks are not runs along one axis"]
        return [f"its blocks are longer than {_LONGEST_BLOCK}"] if length > _LONGEST_BLOCK else []

    def clear(self, slots: Slots) -> None:
        """All that there is to do for an array of no values, whose rows may still have entries."""
        for slot in self.results:
            clear(slots[slot])

    def __str__(self) -> str:
        if not self.choices:
            return "codes for the given scales"
        if len(self.choices) > 1:
            return "a search for each block's scale, which is then rounded within its super-block"
        is_search = self.choices[0].method.kind != "range"
        return "a search for each block's scale" if is_search else "scales from each block's range"


def describe(scheme: Scheme, encode: Cast, results: dict[str, Spec]) -> Fitting:
    assert encode.scales
    source, element = encode.source, scheme.element
    grids: dict[Role, Grid] = {grid.role: grid for grid in encode.scales.grids}
    stored = {grid_slot(role): grids[role] for role in grids if grid_slot(role) in results}
    if not scheme.super_block:
        # A codebook's steps are uneven, so the range alone says little about the best scale.
        kind: Literal["range", "search"] = "search" if isinstance(element, Codebook) else "range"
        method = Method(kind, element, scheme.scale, scheme.offset, scheme.has_zero_point)
        return Fitting((Choose("source", source, method, stored, {}),), {}, encode, results)
    room = contiguous(FLOAT32, encode.scales.grid.shape, source.library, source.device)
    best, supers, spans = dict[str, Grid](), dict[str, Grid](), []
    levels: list[tuple[Role, Role, DType | None]] = [
        ("scale", "super_scale", scheme.scale),
        ("offset", "super_offset", scheme.offset),
    ]
    for role, above, dtype in levels:
        if isinstance(dtype, Integer):
            best[f"best_{role}"] = grids[role]._replace(spec=room.broadcast_to(room.shape))
            supers[above] = stored.pop(above)
            blocks = zip(grids[above].block, grids[role].block, strict=True)
            over = {str(above): grids[above]._replace(block=tuple(a // b for a, b in blocks))}
            spans.append(Choose(f"best_{role}", room, Method("range", dtype, FLOAT16), over, {}))
    searching = Method("search", element, FLOAT32, scheme.offset and FLOAT32)
    settling = Method(
        "settle", element, scheme.scale, scheme.offset, shares_bytes=shares_bytes(scheme)
    )
    search = Choose("source", source, searching, best, {})
    settle = Choose("source", source, settling, stored, {**best, **supers})
    return Fitting((search, *spans, settle), dict.fromkeys(best, room), encode, results)


def describe_refining(scheme: Scheme, encode: Cast, results: dict[str, Spec]) -> Fitting:
    """Improve the results in place. Each grid is read under its role's name with "old_" before it.

    Further slots: weights, with a float32 for each column, and unit, the global scale as an array.
    """
    assert encode.scales
    source, grids = encode.source, {grid.role: grid for grid in encode.scales.grids}

    def repeated(length: Shape, shape: Shape) -> Spec:
        return contiguous(FLOAT32, length, source.library, source.device).broadcast_to(shape)

    reads = {f"old_{role}": grid for role, grid in grids.items()}
    if not scheme.super_block:
        reads["unit"] = grids["scale"]._replace(spec=repeated((1,), grids["scale"].spec.shape))
    own = (role for role in grids if grid_slot(role) in results and not role.startswith("super"))
    writes = {grid_slot(role): grids[role] for role in own}
    formats = scheme.element, scheme.scale, scheme.offset
    method = Method(
        "refine", *formats, scheme.has_zero_point, shares_bytes(scheme), scheme.signed_scale
    )
    weights = repeated(source.shape[-1:], source.shape)
    return Fitting((Choose("source", source, method, writes, reads, weights),), {}, encode, results)
