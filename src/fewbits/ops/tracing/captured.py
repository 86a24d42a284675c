"""Turning the numbers that a fused function captures into run-time arguments of its kernel.

Functions that differ only in those numbers then share their machine code.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence

from fewbits.formats.dtypes import FLOAT64, Integer
from fewbits.ops.tracing.recorder import Recorder
from fewbits.plan.graph import Step

_INTEGER_FUNCTIONS = ("floor_divide", "remainder", "fmod", "power")


def as_scalars(recorder: Recorder, first: int) -> tuple[list[Step], tuple[float, ...]]:
    """Make captured numbers scalars, numbered from `first`. Returns the steps and the numbers."""
    steps, values = list(recorder.steps), list[float]()
    kept = recorder.built_in | set(_worth_compiling_in(steps))
    for i, step in enumerate(recorder.steps):
        if recorder.is_fused and step.kind == "constant" and i not in kept:
            steps[i] = step._replace(kind="scalar", detail=first + len(values))
            values.append(value_of(step))
    return steps, tuple(values)


def value_of(constant: Step) -> float:
    code = ">d" if constant.work == FLOAT64 else ">q"
    value: float = struct.unpack(code, constant.detail.to_bytes(8))[0]
    return value


def _worth_compiling_in(steps: Sequence[Step]) -> Iterator[int]:
    """The constants with which a compiler turns a slow operation into a few multiplications.

    Those are the divisors and exponents of integers, which save four fifths of the time or more on
    Ice Lake, and float divisors that are powers of two.
    """
    for step in steps:
        if step.kind != "apply" or step.detail.name not in (*_INTEGER_FUNCTIONS, "divide"):
            continue
        right = step.operands[1]
        while steps[right].kind == "convert":
            (right,) = steps[right].operands
        if steps[right].kind != "constant":
            continue
        is_power_of_two = abs(math.frexp(value_of(steps[right]))[0]) == 0.5
        if isinstance(step.work, Integer) or (step.detail.name == "divide" and is_power_of_two):
            yield right
