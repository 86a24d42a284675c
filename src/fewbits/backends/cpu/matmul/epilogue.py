"""From totals to the output: scale, bias, activation and the one narrowing."""

from __future__ import annotations

from fewbits.backends.cpu import memory
from fewbits.backends.cpu.decode import Vectors, decode
from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function
from fewbits.backends.cpu.memory import Strides
from fewbits.backends.shared.encode import encode
from fewbits.backends.shared.evaluate import activate
from fewbits.backends.shared.types import F64, I64, PTR, U64, code_type, float_type
from fewbits.formats.dtypes import DType, Format
from fewbits.formats.rounding import for_store
from fewbits.plan.graph import Graph


@routine
def epilogue(
    f: Function,
    target: Target,
    work: Format,
    bias_dtype: DType | None,
    activation: Graph | None,
    out_dtype: DType,
) -> None:
    """Finish `rows` by `columns` outputs, and say whether a NaN was lost."""
    totals, pitch, rows, columns, scale, bias, bias_at, out, out_at, numbers = f.parameters(
        PTR, I64, I64, I64, F64, *[PTR] * 5
    )
    real, lanes = float_type(work), target.vector_bits // 16
    bias_strides, out_strides = Strides(bias_at), Strides(out_at)
    bias_step, out_step, alpha = bias_strides.column, out_strides.column, scale.to(real)
    lost, ahead = f.variable(0), rows * out_strides.row  # the next call's outputs
    wanted = len(activation.numbers("scalar")) if activation else 0
    scalars = [(numbers + 8 * i).load(U64).splat(lanes) for i in range(wanted)]
    with f.loop(0, rows) as r:
        bias_row, out_row = bias + r * bias_strides.row, out + r * out_strides.row
        with f.loop(0, columns, lanes) as j:
            count = columns - j
            z = (totals + (r * pitch + j * real.size)).load(real[lanes]) * alpha
            if bias_dtype:
                type = code_type(bias_dtype)[lanes]
                codes = memory.load(bias_row + j * bias_step, type, bias_step, count)
                z += decode(target, codes, bias_dtype, work)
            if activation:
                z = activate(Vectors(target), activation, z, scalars)
            memory.note_nan(lost, count, z, out_dtype)
            codes = encode(Vectors(target), z, out_dtype, for_store(out_dtype))
            memory.store(out_row + j * out_step, codes, out_step, count)
            (out_row + (j * out_step + ahead)).prefetch()
    f.exit(lost.value)
