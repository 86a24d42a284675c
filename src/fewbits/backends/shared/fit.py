"""Choosing a block's scale, and its offset or zero point, from its range or by a search.

Each lane holds one block, so a sum over a block runs in order and never crosses lanes. Nothing is
fused either. That is why every back end makes the same choice.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeAlias

from fewbits.backends.shared.decode import decode
from fewbits.backends.shared.elements import nearest
from fewbits.backends.shared.encode import encode
from fewbits.backends.shared.types import F32, I32, U8
from fewbits.backends.shared.values import Isa, V, absolute, maximum, minimum, select
from fewbits.formats.dtypes import FLOAT32, DType, Format, working_format
from fewbits.formats.rounding import Rounding
from fewbits.plan.fitting import Method, Round, Sweep

State: TypeAlias = Sequence[V]


class BlockLanes(Protocol[V]):
    """A vector of blocks, with the two loops that a back end writes in its own way."""

    @property
    def first(self) -> V:
        """Each block's first value."""

    def fold(self, step: Callable[[State[V], V, V], State[V]], initial: State[V]) -> State[V]:
        """`state = step(state, value, weight)`, for each value of the blocks in turn.

        The weight is the column's, or 1 if there are none. Past the end of a short block it is 0,
        and one of the block's values is repeated.
        """

    def repeat(
        self, count: int, step: Callable[[State[V], V], State[V]], initial: State[V]
    ) -> State[V]:
        """`state = step(state, i)`, for i from 0 up to `count`, given as a float."""


def in_float32(isa: Isa[V], codes: V, dtype: DType) -> V:
    """The values to choose by. A finite one stays finite."""
    values = decode(isa, codes, dtype, work := working_format(dtype))
    if work == FLOAT32:
        return values
    clamped = maximum(minimum(values, FLOAT32.max), -FLOAT32.max)
    return select(absolute(values) > work.max, values, clamped).to(F32)


def _keep_best(state: State[V], error: V, *candidate: V) -> State[V]:
    """`state` is the least error so far, followed by the candidate that had it."""
    is_best = error < state[0]
    return [select(is_best, new, old) for new, old in zip((error, *candidate), state, strict=True)]


def _extent(isa: Isa[V], blocks: BlockLanes[V], method: Method) -> tuple[V, V, V]:
    """The value that is to be code 0, and half the signed distance to the block's other end.

    Third comes zero or, if any value is not finite, NaN. Halving keeps the distance finite.
    """
    first = blocks.first
    zero = first * 0.0

    def widen(state: State[V], x: V, _: V) -> State[V]:
        return [isa.multiply_add(x, 0.0, state[0]), minimum(state[1], x), maximum(state[2], x)]

    def outdo(state: State[V], x: V, _: V) -> State[V]:
        is_larger = absolute(x) > absolute(state[1])
        return [isa.multiply_add(x, 0.0, state[0]), select(is_larger, x, state[1])]

    if not (method.offset or method.has_zero_point):
        flag, extreme = blocks.fold(outdo, [zero, first])
        return zero, extreme * 0.5, flag
    flag, low, high = blocks.fold(widen, [zero, first, first])
    low = minimum(low, 0.0) if method.has_zero_point or method.kind == "search" else low
    high = maximum(high, 0.0) if method.has_zero_point else high
    return low, high * 0.5 - low * 0.5, flag


def _search(isa: Isa[V], blocks: BlockLanes[V], method: Method, low: V, half: V) -> State[V]:
    """The best scale and offset.

    A candidate maps the values to `ideal`, and those round to codes c, leaving the residuals r.
    The line r = slope * c + shift that fits them best corrects the candidate, and what it leaves
    unexplained is the error.
    """
    zero = low * 0.0

    def candidate(sweep: Sweep, state: State[V], i: V) -> State[V]:
        reach = i * sweep.step + sweep.reach
        start, gain = method.anchor - reach if sweep.from_top else zero, reach * 0.5 / half

        def add(sums: State[V], x: V, weight: V) -> State[V]:
            ideal = (x - low) * gain + start if method.offset else x * gain
            codes = nearest(isa, ideal, method.element)
            c, r = codes * weight, (ideal - codes) * weight
            terms = (c * c, r * c, r * r, weight, c, r)
            return [total + term for total, term in zip(sums, terms, strict=False)]

        cc, rc, rr, *others = blocks.fold(add, [zero] * (6 if method.offset else 3))
        shift = zero
        if method.offset:
            n, c, r = others
            shift = minimum((cc * r - c * rc) / (n * cc - c * c), start - low * gain)
            rc, rr = rc - shift * c, rr + shift * (n * shift - 2.0 * r)
        slope, offset = rc / cc, minimum(low + (shift - start) / gain, 0.0)
        return _keep_best(state, (rr - slope * rc) / (reach * reach), (slope + 1.0) / gain, offset)

    state: State[V] = [zero + math.inf, half / (method.anchor / 2), low]
    for sweep in method.sweeps:
        state = blocks.repeat(sweep.candidates, partial(candidate, sweep), state)
    return state[1:]


def _settle(isa: Isa[V], blocks: BlockLanes[V], method: Method, given: State[V]) -> list[V]:
    """The integer scale and offset with the least error, among the best ones' neighbours."""
    dtypes = [dtype for dtype in (method.scale, method.offset) if dtype]
    best, units = given[: len(dtypes)], given[len(dtypes) :]
    centres = [nearest(isa, a / b, dtype) for a, b, dtype in zip(best, units, dtypes, strict=True)]
    zero = centres[0] * 0.0

    def neighbours(tried: list[V], state: State[V], i: V) -> State[V]:
        move = select(i > 1.0, 1.0, -i)  # 0, -1, 1
        tried = [*tried, nearest(isa, centres[len(tried)] + move, dtypes[len(tried)])]
        if len(tried) < len(dtypes):
            return blocks.repeat(3, partial(neighbours, tried), state)
        scale, offset, *_ = *(a * b for a, b in zip(tried, units, strict=True)), zero
        inverse = 1.0 / scale

        def add(sums: State[V], x: V, weight: V) -> State[V]:
            codes = nearest(isa, (x - offset) * inverse, method.element)
            miss = (codes * scale + offset - x) * weight
            return [sums[0] + miss * miss]

        return _keep_best(state, blocks.fold(add, [zero])[0], *tried)

    _, *chosen = blocks.repeat(3, partial(neighbours, []), [zero + math.inf, *centres])
    codes = [each.to(I32).to(U8) for each in chosen]
    return [codes[0] | codes[1] << 4] if method.shares_bytes else codes


def _refine(isa: Isa[V], blocks: BlockLanes[V], method: Method, given: State[V]) -> list[V]:
    """The numbers with the least weighted error: the given ones, or others near them.

    `second` is the offset or the zero point. As the scale changes it moves so that the lowest code,
    the middle or the highest keeps its value.
    """
    has_second = bool(method.offset or method.has_zero_point)
    scale, unit = given[0], given[1 + has_second]
    zero = unit * 0.0
    second = given[1] if has_second else zero
    offset_unit = given[3] if len(given) > 3 else zero + 1.0
    size = 1.0 / (scale * unit)  # errors are measured in the first steps, so squares stay in range

    def error_of(scale: V, second: V) -> V:
        step, offset = scale * unit, second * offset_unit
        inverse = 1.0 / step

        def add(sums: State[V], x: V, weight: V) -> State[V]:
            if method.has_zero_point:
                value = (nearest(isa, x * inverse + second, method.element) - second) * step
            elif method.offset:
                value = nearest(isa, (x - offset) * inverse, method.element) * step + offset
            else:
                value = nearest(isa, x * inverse, method.element) * step
            miss = (value - x) * size * weight
            return [sums[0] + miss * miss]

        return select(step.eq(0.0), math.inf, blocks.fold(add, [zero])[0])

    def candidate(own: Round, centre: State[V], pivot: V, state: State[V], i: V) -> State[V]:
        old, second = centre
        new = nearest(isa, old * (i * own.step + own.first), method.scale)
        if method.has_zero_point:
            second = nearest(isa, pivot - (pivot - second) * old / new, method.element)
        elif method.offset:
            second = nearest(isa, second + pivot * (old - new) * unit / offset_unit, method.offset)
        return _keep_best(state, error_of(new, second), new, second)

    def sweep(own: Round, centre: State[V], state: State[V], i: V) -> State[V]:
        start = centre if has_second else [centre[0] * (1.0 - 2.0 * i), centre[1]]
        each = partial(candidate, own, start, i * (method.anchor / 2))
        return blocks.repeat(own.candidates, each, state)

    state: State[V] = [error_of(scale, second), scale, second]
    for number, own in enumerate(method.rounds):
        ways = 3 if has_second else 1 + (method.is_signed and not number)
        state = blocks.repeat(ways, partial(sweep, own, state[1:]), state)
    formats = method.scale, method.element if method.has_zero_point else method.offset
    codes = [_exactly(isa, x, dtype) for x, dtype in zip(state[1:], formats, strict=True) if dtype]
    return [codes[0] | codes[1] << 4] if method.shares_bytes else codes


def _exactly(isa: Isa[V], values: V, dtype: DType) -> V:
    """The codes of values that the type holds."""
    if isinstance(dtype, Format):
        return encode(isa, values, dtype, Rounding("nearest", "none"))
    return values.to(I32).to(U8)


def _stored(isa: Isa[V], values: V, fmt: DType, largest: float = 1) -> V:
    """Codes of a float format, for values so small that `largest` times as much is finite."""
    assert isinstance(fmt, Format)
    limit = min(fmt.max, FLOAT32.max / max(largest, 1) * (1 - 2 * fmt.eps))
    clamped = maximum(minimum(values + 0.0, limit), -limit)
    return encode(isa, clamped, fmt, Rounding("nearest", "none"))


def choose(isa: Isa[V], blocks: BlockLanes[V], method: Method, given: State[V]) -> list[V]:
    """The codes that each grid gets. `given` are the decoded entries of the grids that it reads."""
    if method.kind in ("settle", "refine"):
        return (_settle if method.kind == "settle" else _refine)(isa, blocks, method, given)
    low, half, flag = _extent(isa, blocks, method)
    scale = half / (method.anchor / 2)
    if method.kind == "search":
        scale, low = _search(isa, blocks, method, low, half)
    is_finite, least = flag.eq(flag), method.least_scale
    scale = select(scale > 0.0, maximum(scale, least), scale)
    scale = select(scale < 0.0, minimum(scale, -least), scale)
    scales = _stored(isa, select(is_finite, scale, math.nan), method.scale, abs(method.anchor))
    if method.has_zero_point:
        zero_point = nearest(isa, -low / decode(isa, scales, method.scale, FLOAT32), method.element)
        return [scales, zero_point.to(I32).to(U8)]
    if method.offset:
        return [scales, _stored(isa, select(is_finite, low, 0.0), method.offset)]
    return [scales]
