"""Attention in float64, a strip of one head's queries at a time."""

from __future__ import annotations

import numpy as np

from fewbits.arrays.buffers import Buffer, Spec
from fewbits.arrays.operands import OperandData
from fewbits.backends.reference import kernel, numbers
from fewbits.backends.reference.matmul import codes_of, strip_of
from fewbits.backends.reference.numbers import Values
from fewbits.formats.dtypes import BOOL
from fewbits.formats.rounding import for_store
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Attention, AttentionNumbers
from fewbits.plan.dispatch import Kernel

_STRIP = 1 << 20  # scores


def _weighted(weights: Values, hidden: Values, rows: Values) -> Values:
    """`weights @ rows`, without the hidden terms."""
    if np.isfinite(rows).all():
        return np.asarray(np.where(hidden, 0, weights) @ rows)
    sums = [w[~h] @ rows[~h] for w, h in zip(weights, hidden, strict=True)]
    return np.reshape(sums, (len(weights), rows.shape[1]))


def _read(buffer: Buffer, spec: Spec, where: tuple[int | slice, ...]) -> Values:
    return numbers.values_of(buffer.numpy(spec)[where], spec.dtype).astype(float)


def _write(buffer: Buffer, spec: Spec, where: tuple[int | slice, ...], values: Values) -> None:
    buffer.numpy(spec)[where] = numbers.narrow(values, spec.dtype, for_store(spec.dtype), values)


def _scores(
    call: Attention,
    products: Values,
    mask: Values | None,
    i: Values,
    j: Values,
    dials: AttentionNumbers,
) -> tuple[Values, Values]:
    """And their slope with respect to the products."""
    scores, slope = products * dials.scale, np.full_like(products, dials.scale)
    if call.softcap:
        bent = np.tanh(scores / dials.softcap)
        scores, slope = dials.softcap * bent, slope * (1 - bent**2)
    hidden = (j - i < call.band[0]) | (j - i > call.band[1])
    if call.mask and mask is not None:
        bias = np.where(mask, 0, -np.inf) if call.mask.dtype == BOOL else mask
        scores, hidden = scores + bias, hidden | (bias == -np.inf)
    return np.where(hidden, -np.inf, scores), slope


def attention(call: Attention, slots: Slots) -> None:
    q, mask, out, statistics = (slots[name] for name in ("q", "mask", "out", "statistics"))
    k, v = OperandData.from_slots(call.k, "k", slots), OperandData.from_slots(call.v, "v", slots)
    dials = AttentionNumbers(*(slots[name] for name in AttentionNumbers._fields))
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
            scores, slope = _scores(call, queries @ keys.T, masks, i, j, dials)
            hidden, peaks = scores == -np.inf, scores.max(1, keepdims=True, initial=-np.inf)
            powers = np.exp(scores - np.where(peaks == -np.inf, 0, peaks))
            totals = powers.sum(1, keepdims=True)
            weights, kept = powers / np.where(totals == 0, 1, totals), np.ones_like(powers)
            if call.dropout:
                index = np.dot((*at, head), call.noise_strides[:-2]) + i * call.keys + j
                kept = (numbers.noise(index, dials.key) >= dials.threshold) * dials.boost
            result = _weighted(weights * kept, hidden, values)
            if not gradients:
                _write(out, call.out, where, result)
                _write(statistics, call.statistics, where, np.hstack([peaks, totals]))
                continue
            upstream = _read(out, call.out, where)
            d_products = (
                weights
                * (upstream @ values.T * kept - (upstream * result).sum(1, keepdims=True))
                * slope
            )
            _write(gradients[0], call.gradients[0], where, _weighted(d_products, hidden, keys))
            d_keys += _weighted(d_products.T, hidden.T, queries)
            d_values += _weighted((weights * kept).T, hidden.T, upstream)
        for buffer, spec, total in zip(
            gradients[1:], call.gradients[1:], (d_keys, d_values), strict=False
        ):
            _write(buffer, spec, (*at, 0), total)


KERNEL: Kernel[Attention] = kernel(attention)
