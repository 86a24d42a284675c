"""Optimizer steps, a parameter at a time."""

from __future__ import annotations

import numpy as np

from fewbits.backends.reference import kernel, numbers
from fewbits.backends.reference.numbers import Values
from fewbits.formats.dtypes import FLOAT32
from fewbits.formats.rounding import NOISE_BITS, for_store
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import OptimizerStep, Rates, Role, Rule
from fewbits.plan.dispatch import Kernel


def _fma(a: Values, b: Values, c: Values) -> Values:
    """Of float32 values, in float64. If it is inexact, it is the neighbour whose last bit is 1."""
    large, small = np.where(abs(a * b) > abs(c), (a * b, c), (c, a * b))
    total = large + small
    lost = small - (total - large)
    moves = (abs(lost) > 0) & np.isfinite(total) & (numbers.bits(total) % 2 == 0)
    odd: Values = np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total)
    return odd


def _caffe2(rule: Rule, x: dict[Role, Values], rates: Rates) -> dict[Role, Values]:
    fmt = FLOAT32 if rule.fp32_update else dict(rule.formats)["param"]

    def r(exact: Values) -> Values:
        return numbers.round_to(exact, fmt, for_store(fmt), exact)

    p, g, m = (x[role].astype(np.float64) for role in ("param", "grad", "momentum"))
    lr, mu, wd = r(np.array([rates.lr, rates.keep, rates.decay], np.float32).astype(np.float64))
    d = np.where((wd == 0) & ~np.isfinite(p), g, r(_fma(wd, p, g)))
    t = r(mu * m)
    v = r(_fma(lr, d, t))
    u = r(r(_fma(mu, v, v)) - t) if rule.nesterov else v
    return {"param": r(p - u), "grad": u, "momentum": v}


def _descend(rule: Rule, x: dict[Role, Values], rates: Rates) -> dict[Role, Values]:
    """NumPy rounds each Python number to the arrays' type."""
    p, g, new = x["param"], x["grad"] * rates.unscale, dict[Role, Values]()
    way = g = g + rates.decay * p if rule.decay == "coupled" else g
    if "momentum" in x:
        m = new["momentum"] = rates.keep * x["momentum"] + rates.take * g
        way = g + rates.keep * m if rule.nesterov else m
    if rule.kind == "adam":
        v = new["variance"] = rates.keep2 * x["variance"] + rates.take2 * g * g
        if "peak" in x:
            v = new["peak"] = np.maximum(x["peak"], v)
        way = rates.unbias * way / (rates.unbias2 * np.sqrt(v) + rates.eps)
    fall = float(rates.lr) * (way + rates.decay * p if rule.decay == "decoupled" else way)
    if "compensation" not in x:
        return new | {"param": p - fall}
    fmt, owed = dict(rule.formats)["param"], x["compensation"] - fall
    moved = numbers.round_to((p + owed).astype(np.float64), fmt, for_store(fmt), p).astype(p.dtype)
    return new | {
        "param": moved,
        "compensation": np.nan_to_num(p - moved + owed, posinf=0, neginf=0),
    }


def step(call: OptimizerStep, slots: Slots) -> None:
    rule, formats, remaining = (
        call.rule,
        dict(call.rule.formats),
        map(slots.__getitem__, call.array_slots),
    )
    rates, key = Rates(*(slots[name] for name in Rates._fields)), slots["key"]
    work = rule.work.name
    for specs, (salt, first) in zip(call.arrays, call.streams, strict=True):
        views = {
            role: next(remaining).numpy(spec) for role, spec in zip(formats, specs, strict=True)
        }
        old = {r: numbers.values_of(x.ravel(), formats[r]).astype(work) for r, x in views.items()}
        index = (first + np.arange(specs[0].size)) % 2**32
        for role, values in (_caffe2 if rule.kind == "caffe2" else _descend)(
            rule, old, rates
        ).items():
            rounding = for_store(
                formats[role], "stochastic" if rule.is_stochastic(role) else "nearest"
            )
            own, shift = rule.draw(role)
            word = numbers.random_word(index, (key + salt + own) % 2**64)
            random = word // 2**shift % 2**16 * 2 ** (NOISE_BITS - 16)
            codes = numbers.narrow(values.astype(np.float64), formats[role], rounding, random)
            views[role][...] = codes.reshape(specs[0].shape)


KERNEL: Kernel[OptimizerStep] = kernel(step)
