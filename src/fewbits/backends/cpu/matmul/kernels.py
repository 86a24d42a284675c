"""The matmul kernels, and what each refuses."""

from __future__ import annotations

from dataclasses import replace

from fewbits.arrays import devices
from fewbits.arrays.buffers import Buffer, Spec, as_buffer
from fewbits.arrays.devices import Device
from fewbits.arrays.operands import Operand, OperandData
from fewbits.backends.cpu import scales, tiers
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.matmul import driver, plan
from fewbits.backends.cpu.matmul.strategy import choose, folds, reader_scale
from fewbits.formats.dtypes import BFLOAT16, UINT8, Format, holds
from fewbits.plan.calls import Matmul
from fewbits.plan.dispatch import Runner
from fewbits.plan.orientation import orient

_ZERO = OperandData(Operand(Spec(UINT8, (), ())), as_buffer("matmul", 0))


def _empty_sum(call: Matmul) -> Matmul:
    """With K = 0, multiply one zero byte by itself instead."""
    a, b = (_ZERO.factor.codes.broadcast_to((*f.codes.shape[:-1], 1)) for f in (call.a, call.b))
    return replace(call, a=Operand(a), b=Operand(b))


def prepare(call: Matmul, target: Target) -> Runner:
    if not call.out.size:
        return lambda *_: False
    (call, swap), empty = orient(call), call.work == 0
    launch = plan.launch(_empty_sum(call) if empty else call, target)
    pack, pack_globals = driver.Arguments.layout.pack, scales.GlobalScales.layout.pack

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
