"""The matmul's entries for dispatch: a kernel for each tier of each instruction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from fewbits.arrays.buffers import as_buffer
from fewbits.arrays.devices import Device
from fewbits.arrays.operands import Operand, grid_slot
from fewbits.backends.cpu import scales, tiers
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.matmul import ahead, driver, split
from fewbits.backends.cpu.matmul.instructions import (
    FLOAT32_FMA,
    FLOAT64_FMA,
    INSTRUCTIONS,
    Instruction,
)
from fewbits.backends.cpu.matmul.integer_dots import INTEGER_DOTS, baseline_dot
from fewbits.backends.cpu.matmul.parameters import launch_of
from fewbits.backends.cpu.matmul.strategy import choose
from fewbits.formats.dtypes import FLOAT64
from fewbits.formats.elements import whole_numbers
from fewbits.plan.blocks import Block
from fewbits.plan.calls import Matmul
from fewbits.plan.dispatch import Kernel
from fewbits.plan.launches import Commands, Constant
from fewbits.plan.orientation import orient, rounds_input

_ZERO = as_buffer("matmul", np.zeros((), np.uint8))


def arguments_of(call: Matmul, a: str, b: str) -> Block:
    """`a` and `b` name the slots of the call's operands."""
    return driver.MatmulArguments.template(
        a=a,
        a_grids=scales.addresses_of([grid_slot(role, a) for role in call.a.roles]),
        a_globals=scales.GlobalScales.of(a, call.a),
        b=b,
        b_grids=scales.addresses_of([grid_slot(role, b) for role in call.b.roles]),
        b_globals=scales.GlobalScales.of(b, call.b),
        bias="bias" if call.bias else None,
        out="out",
        scale="scale",
    )


def _variant(dot: Instruction, call: Matmul, target: Target) -> Instruction:
    """A tier's plain kernel takes every product, with whichever instruction that needs."""
    if dot is FLOAT32_FMA and rounds_input(call):
        return baseline_dot(target)
    return FLOAT64_FMA if call.accumulator == FLOAT64 else dot


def _multiply(dot: Instruction, target: Target, call: Matmul, a: str, b: str) -> Commands:
    return [launch_of(_variant(dot, call, target), call, target, arguments_of(call, a, b))]


def _in_one_launch(dot: Instruction, call: Matmul, target: Target) -> Commands:
    if not call.out.size:
        return []
    call, swap = orient(call)
    if call.work:
        return _multiply(dot, target, call, *("ba" if swap else "ab"))
    # With K = 0, multiply one zero byte by itself instead.
    a, b = (Operand(_ZERO.spec.broadcast_to((*x.codes.shape[:-1], 1))) for x in (call.a, call.b))
    return [
        Constant("a zero, for an empty sum", "zero", lambda: _ZERO),
        *_multiply(FLOAT32_FMA, target, replace(call, a=a, b=b), "zero", "zero"),
    ]


def _prepare(dot: Instruction, call: Matmul, target: Target) -> Commands:
    oriented, swap = orient(call)
    if not split.pays(oriented):
        return _in_one_launch(dot, call, target)
    multiply, add_up = (partial(_multiply, x, target) for x in (dot, FLOAT32_FMA))
    a, b = ("b", "a") if swap else ("a", "b")
    return split.prepare(oriented, a, b, multiply, add_up)


def _prepare_to_share(dot: Instruction, call: Matmul, target: Target) -> Commands:
    oriented, swap = orient(call)
    if swap or not (call.work and rounds_input(call)):
        return _in_one_launch(dot, call, target)
    arguments = arguments_of(oriented, "a", "b")
    return ahead.prepare(_variant(dot, oriented, target), oriented, target, arguments)


def _summarize(dot: Instruction, call: Matmul, target: Target) -> str:
    if not call.work:
        return "there is nothing to multiply"
    best, mr, *_ = choose(_variant(dot, call, target), orient(call)[0], target)
    kernel, words = best.kernel, []
    if rounds_input(call):
        words.append(f"the input is rounded to int8 in blocks of {call.ROUNDED_BLOCK}")
        if (whole := whole_numbers(kernel.weight.dtype)) and not whole.is_exact:
            words.append("so are the codebook's values")
    tiles = f"{kernel.instruction.description} on {mr}-row tiles"
    return "; ".join([*words, tiles, kernel.description])


def kernels_of(
    dot: Instruction, prepare: Callable[[Instruction, Matmul, Target], Commands] = _prepare
) -> list[Kernel[Matmul]]:
    def with_relevance(kernel: Kernel[Matmul]) -> Kernel[Matmul]:
        def is_foreign(call: Matmul, device: Device) -> bool:
            return kernel.is_foreign(call, device) or dot.is_foreign(call)

        return replace(kernel, is_foreign=is_foreign)

    own = tiers.kernels(partial(prepare, dot), partial(_summarize, dot), dot.refuses, dot.tiers)
    return list(map(with_relevance, own))


_DOTS = (*INTEGER_DOTS, *INSTRUCTIONS)
KERNELS = [kernel for dot in _DOTS for kernel in kernels_of(dot)]
# For products that run together, and often have one input.
SHARING_KERNELS = [kernel for dot in _DOTS for kernel in kernels_of(dot, _prepare_to_share)]
