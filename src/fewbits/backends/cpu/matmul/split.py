"""Split-K, for a product whose outputs are too few to share among threads.

K is cut into parts, which become one more batch axis. A second product, with a row of ones, adds
up the parts and applies the epilogue. The cuts depend on the shape alone, and so do the bits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from fewbits.arrays.buffers import Spec, as_buffer, contiguous
from fewbits.arrays.operands import Operand
from fewbits.formats.packing import round_up
from fewbits.plan.blocks import Address
from fewbits.plan.calls import Matmul
from fewbits.plan.launches import Allocate, Commands, Constant, bound

_SIDE = 64  # the most rows, and outputs in a row
_PART, _FEWEST_PARTS, _MOST_PARTS = 4096, 4, 64  # a part's length is a multiple of the first
_LEAST_WORK = 1 << 19  # multiply-adds that repay a second launch; measured on Zen 5
_ONE = as_buffer("matmul", np.ones((), np.float32))

# The commands for a product, given the slots of its operands.
Multiply: TypeAlias = Callable[[Matmul, str, str], Commands]


def pays(call: Matmul) -> bool:
    """A scaled or packed operand is never cut, so that a row's bits do not depend on its batch."""
    is_plain = not any(x.scales or x.panels for x in (call.a, call.b))
    is_small = max(call.out.shape[-2:]) <= _SIDE and call.out.size <= _SIDE**2
    is_long = call.a.codes.shape[-1] >= _FEWEST_PARTS * _PART and call.work >= _LEAST_WORK
    return is_plain and is_small and is_long


def prepare(call: Matmul, a: str, b: str, multiply: Multiply, add_up: Multiply) -> Commands:
    """For an oriented call. `multiply` takes the parts, and `add_up` takes their sums."""
    k = call.a.codes.shape[-1]
    length = round_up(-(-k // _MOST_PARTS), _PART)
    whole, rest = divmod(k, length)
    sums = contiguous(call.accumulator, (whole + bool(rest), *call.out.shape))

    def parts(first: int, count: int, size: int) -> Commands:
        operands, places = [], {"out": Address("sums", first * sums.strides[0])}
        for slot, x in ((a, call.a.codes), (b, call.b.codes)):
            shape, step = (count, *x.shape[:-1], size), length * x.strides[-1]
            operands.append(Operand(replace(x, shape=shape, strides=(step, *x.strides))))
            places[slot] = Address(slot, first * step)
        out = replace(sums, shape=(count, *call.out.shape))
        part = Matmul(operands[0], operands[1], None, None, call.accumulator, out, out)
        return bound(multiply(part, a, b), scale=1.0, **places)

    return [
        Allocate("sums", sums),
        *parts(0, whole, length),
        *(parts(whole, 1, rest) if rest else []),
        Constant("a one, to add up the parts of K", "one", lambda: _ONE),
        *add_up(_total(call, sums), "one", "sums"),
    ]


def _total(call: Matmul, sums: Spec) -> Matmul:
    """Each row of the result is a row of ones times the parts' sums for that row."""

    def by_rows(x: Spec) -> Spec:
        shape, strides = (*x.shape[:-1], 1, x.shape[-1]), (*x.strides[:-1], 0, x.strides[-1])
        return replace(x, shape=shape, strides=strides)

    shape, strides = ((*t[1:], t[0]) for t in (sums.shape, sums.strides))
    ones = Operand(_ONE.spec.broadcast_to((*shape[:-2], 1, shape[-1])))
    parts, bias = Operand(replace(sums, shape=shape, strides=strides)), call.bias
    return replace(call, a=ones, b=parts, bias=bias and by_rows(bias), out=by_rows(call.out))
