"""The matmul kernels, and what each refuses."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fewbits.arrays import devices
from fewbits.arrays.buffers import as_buffer
from fewbits.arrays.devices import Device
from fewbits.arrays.operands import Operand
from fewbits.backends.cpu import scales, tiers
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.matmul import driver, plan
from fewbits.backends.cpu.matmul.strategy import choose, folds, reader_scale
from fewbits.formats.dtypes import BFLOAT16, Format, holds
from fewbits.plan.blocks import Block
from fewbits.plan.calls import Matmul
from fewbits.plan.launches import Commands, InPython
from fewbits.plan.orientation import orient

_ZERO = as_buffer("matmul", np.zeros((), np.uint8))


def _arguments(call: Matmul, a: str, b: str) -> Block:
    """`a` and `b` name the slots of the call's operands."""
    return driver.Arguments.template(
        a=a,
        a_grid=f"{a}_grid" if call.a.scales else None,
        a_globals=scales.GlobalScales.of(a, call.a),
        b=b,
        b_grid=f"{b}_grid" if call.b.scales else None,
        b_globals=scales.GlobalScales.of(b, call.b),
        bias="bias" if call.bias else None,
        out="out",
        scale="scale",
    )


def prepare(call: Matmul, target: Target) -> Commands:
    if not call.out.size:
        return []
    call, swap = orient(call)
    if call.work:
        return [plan.launch_of(call, target, _arguments(call, *("ba" if swap else "ab")))]
    # With K = 0, multiply one zero byte by itself instead.
    a, b = (Operand(_ZERO.spec.broadcast_to((*x.codes.shape[:-1], 1))) for x in (call.a, call.b))
    call = replace(call, a=a, b=b)
    return [
        InPython("a zero, for an empty sum", lambda slots: slots.update(zero=_ZERO)),
        plan.launch_of(call, target, _arguments(call, "zero", "zero")),
    ]


def _summarize(call: Matmul, target: Target) -> str:
    if not call.work:
        return "there is nothing to multiply"
    return str(choose(orient(call)[0], target))


def _dot_refuses(call: Matmul, device: Device) -> list[str]:
    reasons, (oriented, swapped) = call.objections(), orient(call)
    if "avx512bf16" in device.features and devices.AMD not in device.features:
        reasons.append("on Intel cores the bfloat16 dot product is no faster than FMA")
    for name, factor, is_weight in (("a", call.a, swapped), ("b", call.b, not swapped)):
        dtype = factor.codes.dtype
        if not holds(BFLOAT16, dtype):
            reasons.append(f"{name} is {dtype}, which bfloat16 does not hold")
        elif factor.scales and isinstance(dtype, Format) and folds(factor, call.accumulator):
            if dtype.mantissa_bits + factor.scales.format.mantissa_bits >= BFLOAT16.mantissa_bits:
                reasons.append(f"bfloat16 does not hold {name}'s codes times its scales")
            elif is_weight and not reader_scale(oriented):
                reasons.append(f"{name}'s blocks are not runs of 16, 32 or 64 along K")
    return reasons


def _widening_refuses(call: Matmul, device: Device) -> list[str]:
    is_narrower = orient(call)[0].b.codes.dtype != BFLOAT16
    reason = "a weight that is not bfloat16 decodes to float32 in fewer steps"
    return _dot_refuses(call, device) + [reason] * is_narrower


KERNELS = [
    *tiers.kernels(prepare, _summarize, _widening_refuses, [tiers.NEON_BF16]),
    *tiers.kernels(prepare, _summarize, _dot_refuses, [tiers.AVX512_BF16]),
    *tiers.kernels(prepare, _summarize, lambda call, _: call.objections()),
]
