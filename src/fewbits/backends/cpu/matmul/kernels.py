"""The matmul's entries for dispatch: a kernel for each tier of each instruction."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from fewbits.arrays.buffers import as_buffer
from fewbits.arrays.operands import Operand
from fewbits.backends.cpu import scales, tiers
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.matmul import driver
from fewbits.backends.cpu.matmul.instructions import INSTRUCTIONS, Instruction
from fewbits.backends.cpu.matmul.parameters import launch_of
from fewbits.backends.cpu.matmul.strategy import choose
from fewbits.plan.blocks import Block
from fewbits.plan.calls import Matmul
from fewbits.plan.dispatch import Kernel
from fewbits.plan.launches import Commands, InPython
from fewbits.plan.orientation import orient

_ZERO = as_buffer("matmul", np.zeros((), np.uint8))


def _arguments(call: Matmul, a: str, b: str) -> Block:
    """`a` and `b` name the slots of the call's operands."""
    return driver.MatmulArguments.template(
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


def _prepare(dot: Instruction, call: Matmul, target: Target) -> Commands:
    if not call.out.size:
        return []
    call, swap = orient(call)
    if call.work:
        return [launch_of(dot, call, target, _arguments(call, *("ba" if swap else "ab")))]
    # With K = 0, multiply one zero byte by itself instead.
    a, b = (Operand(_ZERO.spec.broadcast_to((*x.codes.shape[:-1], 1))) for x in (call.a, call.b))
    call = replace(call, a=a, b=b)
    return [
        InPython("a zero, for an empty sum", lambda slots: slots.update(zero=_ZERO)),
        launch_of(dot, call, target, _arguments(call, "zero", "zero")),
    ]


def _summarize(dot: Instruction, call: Matmul, target: Target) -> str:
    if not call.work:
        return "there is nothing to multiply"
    best, mr, *_ = choose(dot, orient(call)[0], target)
    return f"{best.kernel.instruction.description} on {mr}-row tiles; {best.kernel.description}"


def kernels_of(dot: Instruction) -> list[Kernel[Matmul]]:
    return tiers.kernels(partial(_prepare, dot), partial(_summarize, dot), dot.refuses, dot.tiers)


KERNELS = [kernel for dot in INSTRUCTIONS for kernel in kernels_of(dot)]
