"""From a dot product to its weight, and back to its gradient.

A hidden score is minus infinity, and its weight is -0. That tells it from a weight that
underflowed, so that a careful product can leave out what it would multiply.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple

from fewbits.backends.shared.decode import decode
from fewbits.backends.shared.exact import is_finite
from fewbits.backends.shared.exponentials import tanh
from fewbits.backends.shared.types import F32, U32
from fewbits.backends.shared.values import Isa, V, maximum, minimum, select
from fewbits.formats.dtypes import BOOL, FLOAT32, DType, working_format

HIDDEN = -math.inf


def bias_of(isa: Isa[V], codes: V, dtype: DType) -> V:
    """What a mask adds to a score."""
    if dtype == BOOL:
        return select(codes.ne(0), codes.constant(0, F32), HIDDEN)
    bias = decode(isa, codes, dtype, work := working_format(FLOAT32, dtype))
    if work != FLOAT32:  # a finite one hides nothing
        bias = select(is_finite(bias), minimum(maximum(bias, -FLOAT32.max), FLOAT32.max), bias)
    return bias.to(F32)


def biased(scores: V, bias: V) -> V:
    return select(bias.eq(HIDDEN), bias, scores + bias)


def base_of(peaks: V) -> V:
    """What to subtract from a row's scores, even if all of them are hidden."""
    return select(peaks.eq(HIDDEN), 0.0, peaks)


def inverse(totals: V) -> V:
    return select(totals.eq(0), totals, 1.0 / totals)


def marked(scores: V, values: V) -> V:
    """-0 where the score is hidden, and never elsewhere."""
    return select(scores.eq(HIDDEN), values.constant(1 << 31, U32).view(F32), values + 0.0)


class Scoring(NamedTuple, Generic[V]):
    isa: Isa[V]
    scale: V
    cap: V | None

    def scores(self, products: V) -> V:
        scaled = products * self.scale
        return scaled if self.cap is None else tanh(self.isa, scaled * (1.0 / self.cap)) * self.cap

    def gradient(self, unbiased: V, weights: V, upstream: V, delta: V) -> V:
        """The products' over `scale`, given the weights' and their mean. Scaled, fp16 loses it."""
        result = weights * (upstream - delta)
        if self.cap is None:
            return result
        bent = unbiased * (1.0 / self.cap)
        return result * (1.0 - bent * bent)
