"""Optimizer steps, a parameter at a time."""

from __future__ import annotations

import numpy as np

from fewbits.backends.reference import kernel, numbers
from fewbits.backends.reference.numbers import Values
from fewbits.formats.dtypes import FLOAT32
from fewbits.formats.rounding import NOISE_BITS, for_store
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import OptimizerStep, Rates, Role, Rule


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
    moved = numbers.round_to((p + pending).astype(float), fmt, for_store(fmt), p).astype(p.dtype)
    compensation = np.nan_to_num(p - moved + pending, posinf=0, neginf=0)
    return new | {"param": moved, "compensation": compensation}


def step(call: OptimizerStep, slots: Slots) -> None:
    rule, formats = call.rule, dict(call.rule.formats)
    buffers = iter(slots["arrays"])
    rates, key = Rates(*(slots[name] for name in Rates._fields)), slots["key"]
    work, advance = rule.work.name, _caffe2 if rule.kind == "caffe2" else _descend
    for specs, (salt, first) in zip(call.arrays, call.streams, strict=True):
        views = {role: next(buffers).numpy(spec) for role, spec in zip(formats, specs, strict=True)}
        old = {k: numbers.values_of(x.ravel(), formats[k]).astype(work) for k, x in views.items()}
        index = (first + np.arange(specs[0].size)) % 2**32
        for role, values in advance(rule, old, rates).items():
            fmt = formats[role]
            rounding = for_store(fmt, "stochastic" if rule.is_stochastic(role) else "nearest")
            own, shift = rule.draw(role)
            word = numbers.random_word(index, (key + salt + own) % 2**64)
            random = word // 2**shift % 2**16 * 2 ** (NOISE_BITS - 16)
            codes = numbers.narrow(values.astype(np.float64), fmt, rounding, random)
            views[role][...] = codes.reshape(specs[0].shape)


KERNEL = kernel(step)
