"""Quantization from each block's range, or by a search.

The choices depend on float32 sums, which are taken in order so that every back end agrees.
"""

from __future__ import annotations

import math
from itertools import product

import numpy as np

from fewbits.arrays.buffers import allocate_aligned, contiguous
from fewbits.backends.reference import kernel, numbers
from fewbits.backends.reference.cast import cast
from fewbits.backends.reference.numbers import Values
from fewbits.formats.codebooks import Codebook
from fewbits.formats.dtypes import FLOAT32, DType, Format
from fewbits.formats.elements import span
from fewbits.formats.rounding import Rounding
from fewbits.plan.blocks import Slots
from fewbits.plan.fitting import Choose, Fitting, Method

_f32 = np.float32


def _as_blocks(array: Values, block: tuple[int, ...], padding: str) -> Values:
    """A row for each block, in the order of the grid. `padding` is a mode of `np.pad`."""
    sides = list(zip(array.shape, block, strict=True))
    padded = np.pad(array, [(0, -length % size) for length, size in sides], padding)  # type: ignore[call-overload]
    cut = padded.reshape([n for length, size in sides for n in (-(-length // size), size)])
    order = [*range(0, cut.ndim, 2), *range(1, cut.ndim, 2)]
    return np.asarray(cut.transpose(order).reshape(-1, math.prod(block)))


def _total(terms: Values) -> Values:
    return np.add.accumulate(terms, 1)[:, -1:]


def _nearest(values: Values, element: DType) -> Values:
    if isinstance(element, Codebook):
        return element.values.astype(_f32)[numbers.nearest_codes(values, element)]
    lowest, highest = span(element)
    inside = np.fmin(np.fmax(values, lowest), highest)
    if isinstance(element, Format):
        wide = inside.astype(np.float64)
        return numbers.round_to(wide, element, Rounding("nearest", "none"), wide).astype(_f32)
    return np.asarray(np.rint(inside / _f32(element.unit)) * _f32(element.unit))


def _stored(values: Values, fmt: DType, largest: float = 1) -> Values:
    """Rounded to a float format, and so small that `largest` times as much is finite."""
    assert isinstance(fmt, Format)
    limit = min(fmt.max, float(_f32(FLOAT32.max / max(largest, 1) * (1 - 2 * fmt.eps))))
    clipped = np.clip(values, -limit, limit).astype(np.float64)
    return numbers.round_to(clipped, fmt, Rounding("nearest", "none"), clipped).astype(_f32)


def _extent(x: Values, method: Method) -> tuple[Values, Values]:
    """The value that is to be code 0, and half the signed distance to the block's other end."""
    if not (method.offset or method.has_zero_point):
        extreme = np.take_along_axis(x, abs(x).argmax(1, keepdims=True), 1)
        return np.zeros_like(extreme), extreme / 2
    low, high = x.min(1, keepdims=True), x.max(1, keepdims=True)
    low = np.minimum(low, 0) if method.has_zero_point or method.kind == "search" else low
    high = np.maximum(high, 0) if method.has_zero_point else high
    return low + 0, high / 2 - low / 2


def _search(x: Values, inside: Values, method: Method) -> tuple[Values, Values]:
    low, half = _extent(x, method)
    least, scale, offset = np.full_like(low, np.inf), half / _f32(method.anchor / 2), low
    for sweep in method.sweeps:
        for i in range(sweep.candidates):
            reach = _f32(i) * _f32(sweep.step) + _f32(sweep.reach)
            start = _f32(method.anchor) - reach if sweep.from_top else _f32(0)
            gain = reach / 2 / half
            ideal = (x - low) * gain + start
            codes = _nearest(ideal, method.element)
            c, r = codes * inside, (ideal - codes) * inside
            cc, rc, rr = _total(c * c), _total(r * c), _total(r * r)
            shift = np.zeros_like(low)
            if method.offset:  # the least squares of r = slope * c + shift
                n, sum_c, sum_r = _total(inside), _total(c), _total(r)
                free = (cc * sum_r - sum_c * rc) / (n * cc - sum_c * sum_c)
                shift = np.where((most := start - low * gain) < free, most, free)
                rc, rr = rc - shift * sum_c, rr + shift * (n * shift - 2 * sum_r)
            error = (rr - rc / cc * rc) / (reach * reach)
            is_best = error < least
            least = np.where(is_best, error, least)
            scale = np.where(is_best, (rc / cc + 1) / gain, scale)
            offset = np.where(is_best, np.minimum(low + (shift - start) / gain, 0), offset)
    return scale, offset


def _settle(x: Values, inside: Values, method: Method, given: list[Values]) -> list[Values]:
    dtypes = [dtype for dtype in (method.scale, method.offset) if dtype]
    best, units = given[: len(dtypes)], given[len(dtypes) :]
    centres = [_nearest(a / b, dtype) for a, b, dtype in zip(best, units, dtypes, strict=True)]
    least, chosen = np.full_like(centres[0], np.inf), centres
    for moves in product((0, -1, 1), repeat=len(dtypes)):
        tried = [_nearest(c + m, t) for c, m, t in zip(centres, moves, dtypes, strict=True)]
        scale, offset, *_ = *(a * b for a, b in zip(tried, units, strict=True)), 0
        codes = _nearest((x - offset) * (1 / scale), method.element)
        miss = (codes * scale + offset - x) * inside
        is_best = (error := _total(miss * miss)) < least
        least = np.where(is_best, error, least)
        chosen = [np.where(is_best, new, old) for new, old in zip(tried, chosen, strict=True)]
    whole = [each.astype(int) for each in chosen]
    return [whole[0] + 16 * whole[1]] if method.shares_bytes else whole


def _refine(x: Values, weights: Values, method: Method, given: list[Values]) -> list[Values]:
    has_second = bool(method.offset or method.has_zero_point)
    scale, unit = given[0], given[1 + has_second]
    second, offset_unit = given[1] if has_second else 0 * unit, given[3] if given[3:] else _f32(1)
    size = 1 / (scale * unit)

    def error_of(scale: Values, second: Values) -> Values:
        step, zero = scale * unit, second * method.has_zero_point
        offset = second * offset_unit if method.offset else np.zeros_like(step)
        values = (_nearest((x - offset) * (1 / step) + zero, method.element) - zero) * step + offset
        miss = (values - x) * size * weights
        return np.where(step == 0, np.inf, _total(miss * miss))

    least = error_of(scale, second)
    for number, own in enumerate(method.rounds):
        signs = (1, -1) if method.is_signed and not (number or has_second) else (1,)
        pivots = [_f32(i * method.anchor / 2) for i in range(3 if has_second else 1)]
        centre, old_second = scale, second
        for sign, pivot, i in product(signs, pivots, range(own.candidates)):
            old, moved = sign * centre, old_second
            new = _nearest(old * (_f32(i) * _f32(own.step) + _f32(own.first)), method.scale)
            if method.has_zero_point:
                moved = _nearest(pivot - (pivot - moved) * old / new, method.element)
            elif method.offset:
                moved = _nearest(moved + pivot * (old - new) * unit / offset_unit, method.offset)
            is_best = (error := error_of(new, moved)) < least
            pairs = (error, least), (new, scale), (moved, second)
            least, scale, second = (np.where(is_best, *pair) for pair in pairs)
    return [scale + 16 * second] if method.shares_bytes else [scale, second][: 1 + has_second]


def _numbers(x: Values, inside: Values, method: Method, given: list[Values]) -> list[Values]:
    """The values that each grid gets, for blocks that are the rows of `x`."""
    if method.kind in ("settle", "refine"):
        return (_settle if method.kind == "settle" else _refine)(x, inside, method, given)
    low, half = _extent(x, method)
    scale = half / _f32(method.anchor / 2)
    if method.kind == "search":
        scale, low = _search(x, inside, method)
    is_finite = np.isfinite(x).all(1, keepdims=True)
    scale = np.sign(scale) * np.maximum(abs(scale), _f32(method.least_scale))
    scale = _stored(np.where(is_finite, scale + 0, np.nan), method.scale, abs(method.anchor))
    if method.has_zero_point:
        return [scale, _nearest(-low / scale, method.element).astype(int)]
    offset = np.where(is_finite, low + 0, 0)
    return [scale, _stored(offset, method.offset)] if method.offset else [scale]


def _choose(step: Choose, slots: Slots) -> None:
    source, block = np.atleast_1d(slots[step.slot].numpy(step.source)), step.block or (1,)
    wide = numbers.values_of(source, step.source.dtype).astype(np.float64)
    values = np.where(np.isinf(wide), wide, np.clip(wide, -FLOAT32.max, FLOAT32.max)).astype(_f32)
    weights = slots["weights"].numpy(step.weights) if step.weights else np.ones_like(values)
    x, inside = _as_blocks(values, block, "edge"), _as_blocks(weights, block, "constant")
    given = []
    for slot, grid in step.reads.items():
        stored = np.atleast_1d(slots[slot].numpy(grid.spec))
        entries = numbers.values_of(stored, grid.spec.dtype).astype(_f32)
        for axis, (length, size) in enumerate(zip(source.shape, block, strict=True)):
            entries = entries.take(np.arange(0, length, size) // (grid.block or (1,))[axis], axis)
        given.append(entries.reshape(-1, 1))
    found = _numbers(x, inside, step.method, given)
    for (slot, grid), column in zip(step.writes.items(), found, strict=True):
        if isinstance(grid.spec.dtype, Format):  # which NumPy may lack
            wide = column.astype(np.float64)
            column = numbers.narrow(wide, grid.spec.dtype, Rounding("nearest", "none"), wide)
        slots[slot].numpy(grid.spec)[...] = column.reshape(grid.spec.shape)


def fit(call: Fitting, slots: Slots) -> None:
    if not call.work:
        return call.clear(slots)
    for slot, spec in call.temporaries.items():
        slots[slot] = allocate_aligned(contiguous(spec.dtype, spec.shape))
    for step in call.choices:
        _choose(step, slots)
    cast(call.encode, slots)
    return None


KERNEL = kernel(fit)
