"""Attention in float64, a strip of one head's queries at a time."""

from __future__ import annotations

import numpy as np

from fewbits.arrays.buffers import Buffer, Spec
from fewbits.arrays.operands import OperandData
from fewbits.backends.reference import kernel
from fewbits.backends.reference.matmul import codes_of, strip_of
from fewbits.backends.reference.numbers import Values, narrow, noise, values_of
from fewbits.formats.dtypes import BOOL
from fewbits.formats.rounding import for_store
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Attention, AttentionNumbers

_STRIP = 1 << 20  # scores


def _weighted(weights: Values, hidden: Values, rows: Values) -> Values:
    """`weights @ rows`, without the hidden terms."""
    if np.isfinite(rows).all():
        return np.asarray(np.where(hidden, 0, weights) @ rows)
    sums = [w[~h] @ rows[~h] for w, h in zip(weights, hidden, strict=True)]
    return np.reshape(sums, (len(weights), rows.shape[1]))


def _read(buffer: Buffer, spec: Spec, where: tuple[int | slice, ...]) -> Values:
    return values_of(buffer.numpy(spec)[where], spec.dtype).astype(float)


def _write(buffer: Buffer, spec: Spec, where: tuple[int | slice, ...], values: Values) -> None:
    buffer.numpy(spec)[where] = narrow(values, spec.dtype, for_store(spec.dtype), values)


def _scores(
    call: Attention, products: Values, mask: Values | None, gaps: Values, numbers: AttentionNumbers
) -> tuple[Values, Values]:
    """The scores, and their derivatives by the products. `gaps` is key index minus query index."""
    scores, slope = products * numbers.scale, np.full_like(products, numbers.scale)
    if call.softcap:
        bent = np.tanh(scores / numbers.softcap)
        scores, slope = numbers.softcap * bent, slope * (1 - bent**2)
    hidden = (gaps < call.band[0]) | (gaps > call.band[1])
    if call.mask and mask is not None:
        bias = np.where(mask, 0, -np.inf) if call.mask.dtype == BOOL else mask
        scores, hidden = scores + bias, hidden | (bias == -np.inf)
    return np.where(hidden, -np.inf, scores), slope


def attention(call: Attention, slots: Slots) -> None:
    q, mask, out, statistics = (slots[name] for name in ("q", "mask", "out", "statistics"))
    k, v = OperandData.from_slots(call.k, "k", slots), OperandData.from_slots(call.v, "v", slots)
    numbers = AttentionNumbers(*(slots[name] for name in AttentionNumbers._fields))
    gradients = [slots[name] for name in call.writes] if call.gradients else []
    *batch, group, length, _ = call.q.shape
    k_codes, v_codes = codes_of(k), codes_of(v)
    step = _STRIP // max(call.span, 1) + 1
    for at in np.ndindex(*batch):
        seen = slice(at[-1] * call.span, (at[-1] + 1) * call.span)
        keys = strip_of(k, k_codes, seen, (*at, 0))
        values = strip_of(v, v_codes, seen, (*at, 0))
        d_keys, d_values, j = np.zeros_like(keys), np.zeros_like(values), np.arange(call.keys)[seen]
        for head, start in np.ndindex(group, -(-length // step)):
            where = (*at, head, slice(start * step, (start + 1) * step))
            queries, i = _read(q, call.q, where), np.arange(length)[where[-1], None]
            masks = _read(mask, call.mask, (*where, seen)) if mask and call.mask else None
            scores, slope = _scores(call, queries @ keys.T, masks, j - i, numbers)
            hidden, row_max = scores == -np.inf, scores.max(1, keepdims=True, initial=-np.inf)
            powers = np.exp(scores - np.where(row_max == -np.inf, 0, row_max))
            row_sum = powers.sum(1, keepdims=True)
            weights, kept = powers / np.where(row_sum == 0, 1, row_sum), np.ones_like(powers)
            if call.dropout:
                index = np.dot((*at, head), call.noise_strides[:-2]) + i * call.keys + j
                kept = (noise(index, numbers.key) >= numbers.threshold) * numbers.boost
            result = _weighted(weights * kept, hidden, values)
            if not gradients:
                _write(out, call.out, where, result)
                _write(statistics, call.statistics, where, np.hstack([row_max, row_sum]))
                continue
            upstream = _read(out, call.out, where)
            delta = (upstream * result).sum(1, keepdims=True)
            d_products = weights * (upstream @ values.T * kept - delta) * slope
            _write(gradients[0], call.gradients[0], where, _weighted(d_products, hidden, keys))
            d_keys += _weighted(d_products.T, hidden.T, queries)
            d_values += _weighted((weights * kept).T, hidden.T, upstream)
        if gradients:
            _write(gradients[1], call.gradients[1], (*at, 0), d_keys)
            _write(gradients[2], call.gradients[2], (*at, 0), d_values)


KERNEL = kernel(attention)
