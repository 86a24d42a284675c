"""Matrix products in float64, a strip of each operand at a time."""

from __future__ import annotations

import math
from itertools import product

import numpy as np

from fewbits.arrays.operands import OperandData
from fewbits.backends.reference import kernel, numbers
from fewbits.backends.reference.evaluate import Evaluation
from fewbits.backends.reference.numbers import Values
from fewbits.formats.layout import Shape
from fewbits.formats.packing import Bits
from fewbits.formats.rounding import for_store
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Matmul

_STRIP = 1 << 21  # elements


def codes_of(data: OperandData) -> Values:
    operand, buffer, *_ = data
    stored = operand.stored
    if operand.panels:
        codes = operand.panels.placement(*stored.shape[-2:]).unpack(buffer.numpy())
    else:
        codes = buffer.numpy(stored)
    if operand.sub_byte:
        length = operand.codes.shape[-2 if operand.flipped else -1]
        codes = Bits(operand.codes.dtype.bits).unpack(codes, length)
    oriented = codes.swapaxes(-1, -2) if operand.flipped else codes
    return np.broadcast_to(oriented, operand.codes.shape)


def strip_of(data: OperandData, codes: Values, rows: slice, at: Shape = ()) -> Values:
    """The values of some rows, of every matrix or of the one `at` an index."""
    operand = data.operand
    values = numbers.values_of(codes[at][..., rows, :], operand.codes.dtype).astype(np.float64)
    if operand.scales is None or data.grid is None:
        return values
    grid, block = data.grid.numpy(operand.scales.grid)[at], operand.scales.block
    i, j = np.arange(codes.shape[-2])[rows, None], np.arange(codes.shape[-1])
    spread = grid[..., i // block[-2], j // block[-1]]
    scales = numbers.scales_of(spread, operand.scales.format, data.globals)
    return (values.astype(np.float32) * scales).astype(np.float64)


def matmul(call: Matmul, slots: Slots) -> bool:
    a, b = OperandData.from_slots(call.a, "a", slots), OperandData.from_slots(call.b, "b", slots)
    bias, out, scale = slots["bias"], slots["out"], slots["scale"]
    result, dtype, lost = out.numpy(call.out), call.out.dtype, False
    a_codes, b_codes = codes_of(a), codes_of(b)
    *batch, m, k = a_codes.shape
    step = max(1, min(1024, _STRIP // max(1, k * math.prod(batch))))
    strips = ([slice(i, i + step) for i in range(0, n, step)] for n in (m, result.shape[-1]))
    for rows, columns in product(*strips):
        left, right = strip_of(a, a_codes, rows), strip_of(b, b_codes, columns)
        z = left @ right.swapaxes(-1, -2) * np.array(scale, call.accumulator.name)
        if bias and call.bias:
            offsets = numbers.values_of(bias.numpy(call.bias)[..., rows, columns], call.bias.dtype)
            z += offsets.astype(call.accumulator.name)
        if graph := call.activation:
            z = Evaluation(graph, [z], precise=True).values[graph.outputs[0].step]
            z = np.broadcast_to(z.astype(float), result[..., rows, columns].shape)
        lost |= numbers.loses_nan(z, dtype)
        result[..., rows, columns] = numbers.narrow(z, dtype, for_store(dtype), z)
    return lost


KERNEL = kernel(matmul)
