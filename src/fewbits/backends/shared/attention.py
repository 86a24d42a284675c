"""Attention's arithmetic on scores: scaling, soft-capping, masking, and the gradient.

A masked ("hidden") score is minus infinity, and its softmax weight is -0. That tells it from a
weight that underflowed to +0, so that a product can skip it rather than multiply it by a NaN.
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
    """What a mask adds to each score, in float32: `HIDDEN` where a boolean mask is false."""
    if dtype == BOOL:
        return select(codes.ne(0), codes.constant(0, F32), HIDDEN)
    work = working_format(FLOAT32, dtype)
    bias = decode(isa, codes, dtype, work)
    if work != FLOAT32:  # a finite bias must not overflow into `HIDDEN`
        bias = select(is_finite(bias), minimum(maximum(bias, -FLOAT32.max), FLOAT32.max), bias)
    return bias.to(F32)


def biased(scores: V, bias: V) -> V:
    return select(bias.eq(HIDDEN), bias, scores + bias)


def base_of(row_max: V) -> V:
    """What softmax subtracts from a row's scores: their maximum, or 0 if all are hidden."""
    return select(row_max.eq(HIDDEN), 0.0, row_max)


def inverse(totals: V) -> V:
    return select(totals.eq(0), totals, 1.0 / totals)


def marked(scores: V, values: V) -> V:
    """`values`, with -0 where the score is hidden, and with any other -0 made +0."""
    return select(scores.eq(HIDDEN), values.constant(1 << 31, U32).view(F32), values + 0.0)


class Scoring(NamedTuple, Generic[V]):
    isa: Isa[V]
    scale: V
    cap: V | None

    def scores(self, products: V) -> V:
        scaled = products * self.scale
        return scaled if self.cap is None else tanh(self.isa, scaled * (1.0 / self.cap)) * self.cap

    def gradient(self, unbiased: V, weights: V, upstream: V, delta: V) -> V:
        """The gradient of the dot products, not yet times `scale`, after which fp16 would lose it.

        `unbiased` is the scores before the mask, `upstream` the gradient of the softmax `weights`,
        and `delta` its weighted mean over the row.
        """
        result = weights * (upstream - delta)
        if self.cap is None:
            return result
        tanh_value = unbiased * (1.0 / self.cap)
        return result * (1.0 - tanh_value * tanh_value)
