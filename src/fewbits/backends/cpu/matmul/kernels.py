"""The matmul's entries for dispatch: a kernel for each tier of each instruction."""

from __future__ import annotations

from dataclasses import replace

from fewbits.arrays.buffers import Buffer, Spec, as_buffer
from fewbits.arrays.operands import Operand, OperandData
from fewbits.backends.cpu import scales, tiers
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.matmul import driver, parameters
from fewbits.backends.cpu.matmul.instructions import INSTRUCTIONS
from fewbits.backends.cpu.matmul.strategy import choose
from fewbits.formats.dtypes import FLOAT64, UINT8
from fewbits.plan.calls import Matmul
from fewbits.plan.dispatch import Runner
from fewbits.plan.orientation import orient

_ZERO = OperandData(Operand(Spec(UINT8, (), ())), as_buffer("matmul", 0))


def _empty_sum(call: Matmul) -> Matmul:
    """With K = 0, multiply one zero byte by itself instead."""
    a, b = (_ZERO.factor.codes.broadcast_to((*x.codes.shape[:-1], 1)) for x in (call.a, call.b))
    return replace(call, a=Operand(a), b=Operand(b))


def prepare(call: Matmul, target: Target) -> Runner:
    if not call.out.size:
        return lambda *_: False
    (call, swap), empty = orient(call), call.work == 0
    launch = parameters.launch(_empty_sum(call) if empty else call, target)
    pack, pack_globals = driver.MatmulArguments.layout.pack, scales.GlobalScales.layout.pack

    def run(a: OperandData, b: OperandData, bias: Buffer | None, out: Buffer, scale: float) -> bool:
        if swap:
            a, b = b, a
        if empty:
            a = b = _ZERO
        arguments = pack(
            a.codes.address,
            a.grid.address if a.grid else 0,
            pack_globals(*a.globals),
            b.codes.address,
            b.grid.address if b.grid else 0,
            pack_globals(*b.globals),
            bias.address if bias else 0,
            out.address,
            scale,
        )
        return bool(launch(arguments))

    return run


def _summarize(call: Matmul, target: Target) -> str:
    if not call.work:
        return "there is nothing to multiply"
    best, mr, *_ = choose(orient(call)[0], target)
    return f"{best.kernel.instruction.description} on {mr}-row tiles; {best.kernel.description}"


# A tier has one kernel, which also takes the float64 products.
KERNELS = [
    kernel
    for each in INSTRUCTIONS
    if each.accumulator != FLOAT64
    for kernel in tiers.kernels(prepare, _summarize, each.refuses, each.tiers)
]
