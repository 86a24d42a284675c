"""Matrix products in float64, a strip of each operand at a time."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product

import numpy as np

from fewbits.arrays.buffers import Buffer
from fewbits.arrays.operands import Grid, OperandData
from fewbits.backends.reference import kernel, numbers
from fewbits.backends.reference.evaluate import Evaluation
from fewbits.backends.reference.numbers import Values
from fewbits.formats.codebooks import Codebook
from fewbits.formats.dtypes import FLOAT32
from fewbits.formats.elements import whole_numbers
from fewbits.formats.layout import Shape
from fewbits.formats.packing import Bits
from fewbits.formats.rounding import for_store
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Matmul
from fewbits.plan.orientation import rounds_input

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


def _entries(data: OperandData, grid: Grid, buffer: Buffer) -> Values:
    operand = data.operand
    if not (operand.scales and operand.scales.panels):
        return buffer.numpy(grid.spec)
    shape = grid.spec.shape[-2:][:: -1 if operand.flipped else 1]
    entries = operand.scales.panels.placement(*shape).unpack(numbers.bits(buffer.numpy()))
    return np.broadcast_to(entries.T if operand.flipped else entries, grid.spec.shape)


def strip_of(
    data: OperandData, codes: Values, rows: slice, at: Shape = (), in_int8: bool = False
) -> Values:
    """The values of some rows, of every matrix or of the one `at` an index.

    With `in_int8`, a codebook's values are the whole numbers that an integer dot product takes.
    """
    operand, dtype = data.operand, data.operand.codes.dtype
    if in_int8 and isinstance(dtype, Codebook) and (whole := whole_numbers(dtype)):
        dtype = Codebook(np.array(whole.table) * whole.unit)
    values = numbers.values_of(codes[at][..., rows, :], dtype).astype(np.float64)
    if operand.scales is None:
        return values
    i, j = np.arange(codes.shape[-2])[rows, None], np.arange(codes.shape[-1])
    entries = (
        (grid, _entries(data, grid, buffer)[at][..., i // grid.block[-2], j // grid.block[-1]])
        for grid, buffer in zip(operand.grids, data.grids, strict=True)
    )
    return numbers.Affine.of(entries, data.globals).values(values)


def rounded_to_int8(rows: Values) -> Values:
    """The definition of `activations="int8"`: each block of a row becomes int8 codes and a scale.

    The scale is the block's largest magnitude over 127, or NaN if any of its values is not finite.
    """
    rows, starts = rows.astype(np.float32), range(0, rows.shape[-1], Matmul.ROUNDED_BLOCK)
    if not rows.size:
        return rows
    absmax = np.maximum.reduceat(abs(rows), starts, -1)
    scales = np.maximum(absmax / np.float32(127), np.float32(FLOAT32.smallest_normal))
    scales = np.where(np.isfinite(absmax), scales, np.nan)
    scales = scales.repeat(Matmul.ROUNDED_BLOCK, -1)[..., : rows.shape[-1]]
    return np.asarray(np.rint(rows / scales).astype(np.float64) * scales)


def matmul(call: Matmul, slots: Slots) -> bool:
    a, b = OperandData.from_slots(call.a, "a", slots), OperandData.from_slots(call.b, "b", slots)
    rounds = rounds_input(call)

    def strip(x: OperandData, codes: Values, rows: slice) -> Values:
        values = strip_of(x, codes, rows, in_int8=rounds and x.operand.rounds_input)
        return rounded_to_int8(values) if rounds and not x.operand.rounds_input else values

    bias, out, scale = slots["bias"], slots["out"], slots["scale"]
    result, dtype, lost = out.numpy(call.out), call.out.dtype, False
    a_codes, b_codes = codes_of(a), codes_of(b)
    *batch, m, k = a_codes.shape
    step = max(1, min(1024, _STRIP // max(1, k * math.prod(batch))))
    strips = ([slice(i, i + step) for i in range(0, n, step)] for n in (m, result.shape[-1]))
    for rows, columns in product(*strips):
        left, right = strip(a, a_codes, rows), strip(b, b_codes, columns)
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


def _summarize(call: Matmul, _: object) -> str:
    return "plain NumPy" + (", on input rounded to int8" if rounds_input(call) else "")


KERNEL = replace(kernel(matmul), summarize=_summarize)
