"""Optimizer steps, a parameter at a time."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from fewbits.backends.reference import kernel, numbers
from fewbits.backends.reference.numbers import Values
from fewbits.formats.dtypes import FLOAT32, Format
from fewbits.formats.rounding import NOISE_BITS, for_store
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import STATE_BLOCK, OptimizerStep, Rates, Role, Rule


def _fma(a: Values, b: Values, c: Values) -> Values:
    """`a * b + c` for float32 values, in float64. It rounds to odd, so may be rounded again."""
    large, small = np.where(abs(a * b) > abs(c), (a * b, c), (c, a * b))
    total = large + small
    lost = small - (total - large)
    moves = (abs(lost) > 0) & np.isfinite(total) & (numbers.bits(total) % 2 == 0)
    odd: Values = np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total)
    return odd


def _caffe2(rule: Rule, x: dict[Role, Values], rates: Rates) -> dict[Role, Values]:
    fmt = FLOAT32 if rule.fp32_update else dict(rule.formats)["param"]
    assert isinstance(fmt, Format)

    def rounded(exact: Values) -> Values:
        return numbers.round_to(exact, fmt, for_store(fmt), exact)

    p, g, m = (x[role].astype(np.float64) for role in ("param", "grad", "momentum"))
    lr, mu, wd = rounded(np.array([rates.lr, rates.keep, rates.decay], np.float32).astype(float))
    d = np.where((wd == 0) & ~np.isfinite(p), g, rounded(_fma(wd, p, g)))
    t = rounded(mu * m)
    v = rounded(_fma(lr, d, t))
    u = rounded(rounded(_fma(mu, v, v)) - t) if rule.nesterov else v
    return {"param": rounded(p - u), "grad": u, "momentum": v}


def _descend(rule: Rule, x: dict[Role, Values], rates: Rates) -> dict[Role, Values]:
    """A step of SGD or Adam, in the arrays' type, to which NumPy rounds each Python number."""
    p, g, new = x["param"], x["grad"] * rates.unscale, dict[Role, Values]()
    direction = g = g + rates.decay * p if rule.decay == "coupled" else g
    if "momentum" in x:
        m = new["momentum"] = rates.keep * x["momentum"] + rates.take * g
        direction = g + rates.keep * m if rule.nesterov else m
    if rule.kind == "adam":
        v = new["variance"] = rates.keep2 * x["variance"] + rates.take2 * g * g
        if "max_variance" in x:
            v = new["max_variance"] = np.maximum(x["max_variance"], v)
        direction = rates.unbias * direction / (rates.unbias2 * np.sqrt(v) + rates.eps)
    if rule.decay == "decoupled":
        direction = direction + rates.decay * p
    update = float(rates.lr) * direction
    if "compensation" not in x:
        return new | {"param": p - update}
    fmt, pending = dict(rule.formats)["param"], x["compensation"] - update
    assert isinstance(fmt, Format)
    moved = numbers.round_to((p + pending).astype(float), fmt, for_store(fmt), p).astype(p.dtype)
    compensation = np.nan_to_num(p - moved + pending, posinf=0, neginf=0)
    return new | {"param": moved, "compensation": compensation}


def from_bytes(role: Role, codes: NDArray[np.int8], scale: NDArray[np.int16]) -> Values:
    above = codes.astype(np.int64) % (128 if role == "momentum" else 256)
    levels = above + scale.repeat(STATE_BLOCK, 1)[:, : codes.shape[1]]
    values = (levels * 2**20).astype(np.uint32).view(np.float32)
    return (
        np.where(above == 0, 0, np.where(codes < 0, -values, values))
        if role == "momentum"
        else values
    )


def to_bytes(
    role: Role, values: Values, chance: Values | float
) -> tuple[NDArray[np.int8], NDArray[np.int16]]:
    """A value goes up a level if `chance`, from 0 to 1, is at least its distance from there."""
    levels = np.floor(abs(values).view(np.uint32) / 2**20 + chance).astype(np.int64)
    levels, most = np.where(np.isnan(values), 0x7FC, levels), 127 if role == "momentum" else 255
    tops = np.maximum.reduceat(levels, np.arange(0, values.shape[1], STATE_BLOCK), 1)
    scale = np.maximum(tops - most, 0)
    above = np.maximum(levels - scale.repeat(STATE_BLOCK, 1)[:, : values.shape[1]], 0)
    signs = 128 * (np.signbit(values) & ~np.isnan(values) & (role == "momentum"))
    return (above + signs).astype(np.uint8).view(np.int8), scale.astype(np.int16)


def step(call: OptimizerStep, slots: Slots) -> None:
    rule, formats = call.rule, dict(call.rule.formats)
    buffers = iter(slots["arrays"])
    rates, key = Rates(*(slots[name] for name in Rates._fields)), slots["key"]
    work, advance = rule.work.name, _caffe2 if rule.kind == "caffe2" else _descend
    for specs, (salt, first) in zip(call.arrays, call.streams, strict=True):
        views = {role: next(buffers).numpy(spec) for role, spec in zip(formats, specs, strict=True)}
        floats = (role for role in views if isinstance(formats[role], Format))
        old = {k: numbers.values_of(views[k].ravel(), formats[k]).astype(work) for k in floats}
        old |= {k: from_bytes(k, views[k], views[x]).ravel() for k, x in rule.in_bytes.items()}
        index = (first + np.arange(specs[0].size)) % 2**32
        word = numbers.random_word(index, (key + salt) % 2**64)
        for role, values in advance(rule, old, rates).items():
            shift, bits = rule.draw(role)
            chance = (word // 2**shift % 2**bits + 0.5 * (bits < 16)) / 2**bits
            if scale := rule.in_bytes.get(role):
                matrices = (x.reshape(specs[0].shape) for x in (values, chance))
                views[role][...], views[scale][...] = to_bytes(role, *matrices)
                continue
            fmt, random = formats[role], (chance * 2**NOISE_BITS).astype(word.dtype)
            rounding = for_store(fmt, "stochastic" if rule.is_stochastic(role) else "nearest")
            codes = numbers.narrow(values.astype(np.float64), fmt, rounding, random)
            views[role][...] = codes.reshape(specs[0].shape)


KERNEL = kernel(step)
