"""The one loop nest. It knows no format, and only calls the routines that its parameters name.

          kc
b   nc | [##]      |     for each kc of K:
                             run the weight's stages on nc x kc
       | [##] slab |         for each slab of the task's mc rows:
a   mc |           |             run a's stages on slab x kc
       |           |             for each mr rows: the microkernel adds to the mc x nc totals
       0           K             after the last kc: the epilogue turns totals into outputs
"""

from __future__ import annotations

from fewbits.backends.cpu.jit.compiler import Target, routine
from fewbits.backends.cpu.jit.ir import Function, Value
from fewbits.backends.cpu.jit.record import Field, Nested, Pointer, Record, Repeated
from fewbits.backends.cpu.jit.scheduler import exit_if_cancelled
from fewbits.backends.cpu.matmul.loops import BlockScales, Pitches
from fewbits.backends.cpu.memory import Strides
from fewbits.backends.cpu.scales import GlobalScales, GridAxes, Grids
from fewbits.backends.cpu.tiling import locate
from fewbits.backends.shared.types import F64, I64, PTR
from fewbits.backends.shared.values import minimum, select
from fewbits.formats.schemes import MOST_GRIDS


class MatmulArguments(Record):
    a = Field(PTR)
    a_grids = Repeated(Pointer, MOST_GRIDS)
    a_globals = Nested(GlobalScales)
    b = Field(PTR)
    b_grids = Repeated(Pointer, MOST_GRIDS)
    b_globals = Nested(GlobalScales)
    bias = Field(PTR)
    out = Field(PTR)
    scale = Field(F64)


class StageParameters(Record):
    """One call of `routine(block, pitches, out, pitch)`."""

    routine = Field(PTR)
    once = Field()  # whether what it makes for the first kc serves for all of K
    out = Field()  # an offset in scratch
    pitch = Field()


class OperandParameters(Record):
    strides = Nested(Strides)  # between rows, and along K
    bits = Field()  # how far a code advances along K, in eighths of that stride
    grids = Nested(Grids)
    stages = Field()  # how many


class MatmulParameters(Record):
    """Followed by a's stages, b's stages, the activation's constants and the tiling."""

    a = Nested(OperandParameters)
    b = Nested(OperandParameters)
    bias = Nested(Strides)
    out = Nested(Strides)
    pitches = Nested(Pitches)
    k = Field()
    kc = Field()
    slab = Field()  # rows of `a` that are staged at once
    microkernel = Field(PTR)
    epilogue = Field(PTR)
    constants = Field()  # how many


class OperandBlock(Record):
    """Some rows of an operand by kc values of K. Each stage updates it for the next."""

    row = Field()
    rows = Field()
    k = Field()
    kc = Field()
    origin = Field(PTR)  # of the whole matrix
    data = Field(PTR)  # of this block
    stride = Field()  # between rows
    k_stride = Field()
    origins = Repeated(Pointer, MOST_GRIDS)  # of the whole matrix's grids, as they are stored
    grids = Field(PTR)  # their axes
    globals = Field(PTR)
    block_scales = Repeated(BlockScales, MOST_GRIDS)  # the weight's, for the decoder
    segment_scales = Field(PTR)  # for the segments' sums

    @property
    def extent(self) -> tuple[Value, Value, Value, Value]:
        return self.row, self.rows, self.k, self.kc

    def grid(self, i: int) -> tuple[Value, GridAxes]:
        """The origin and the axes of one of the operand's grids."""
        return self.origins[i].value, Grids(self.grids).axes[i]


@routine
def matmul(f: Function, target: Target) -> None:
    """One task: mc x nc outputs. The result says whether a NaN was lost."""
    arguments_at, parameters_at, index, scratch = f.parameters(PTR, PTR, I64, PTR)
    given, parameters = MatmulArguments(arguments_at), MatmulParameters(parameters_at)
    words = I64[Pitches.layout.size // 8]
    pitches, lost, stage_size = Pitches(f.stack(words)), f.variable(0), StageParameters.layout.size
    pitches.address.store(parameters.pitches.address.load(words))
    a_stages = parameters.end
    b_stages = a_stages + parameters.a.stages * stage_size
    constants = b_stages + parameters.b.stages * stage_size
    bases = [given.a, given.b, given.bias, given.out]
    bases += [grid.value for grid in (*given.a_grids, *given.b_grids)]
    first_row, mc, n, nc, origins = locate(constants + 8 * parameters.constants, index, bases)
    a_origin, b_origin, bias, out, *grids = origins
    a, b = (OperandBlock(f.stack(I64[OperandBlock.layout.size // 8])) for _ in "ab")
    a.update(grids=parameters.a.grids.address, globals=given.a_globals.address)
    b.update(grids=parameters.b.grids.address, globals=given.b_globals.address)
    for pointer, grid in zip((*a.origins, *b.origins), grids, strict=True):
        pointer.update(value=grid)

    def run(stages: Value, block: OperandBlock, operand: OperandParameters, origin: Value) -> None:
        data = origin + _offset(operand, block.row, block.k)
        stride, k_stride = operand.strides.row, operand.strides.column
        block.update(origin=origin, data=data, stride=stride, k_stride=k_stride)
        with f.loop(0, operand.stages) as i:
            stage = StageParameters(stages + i * stage_size)
            with f.when(block.k.eq(0) | stage.once.eq(0)):
                stage.routine.call(block.address, pitches.address, scratch + stage.out, stage.pitch)

    with f.loop(0, parameters.k, parameters.kc) as k:
        exit_if_cancelled(parameters_at)
        kc = minimum(parameters.kc, parameters.k - k)
        b.update(row=n, rows=nc, k=k, kc=kc)
        run(b_stages, b, parameters.b, b_origin)
        with f.loop(0, mc, parameters.slab) as offset:
            m, rows = first_row + offset, minimum(parameters.slab, mc - offset)
            a.update(row=m, rows=rows, k=k, kc=kc)
            run(a_stages, a, parameters.a, a_origin)
            pitches.update(a=a.stride)  # the rows may have stayed where they lie
            # If kc is all of K, the slabs can share their totals, which then stay in cache.
            totals = scratch + select(parameters.k > parameters.kc, offset, 0) * pitches.totals
            upcoming = a_origin + _offset(parameters.a, m + rows, k)
            with f.loop(0, rows, pitches.mr) as r:
                weight = (b.data, b.stride, b.block_scales[0].address)
                operands = (a.data + r * a.stride, *weight, nc, kc)
                scales = (a.segment_scales + 4 * r, b.segment_scales)
                tile = totals + r * pitches.totals
                parameters.microkernel.call(pitches.address, *operands, *scales, tile, k, upcoming)
            with f.when((k + kc).eq(parameters.k)):
                sums = (totals, pitches.totals, rows, nc, given.scale)
                bias_at = bias + (m * parameters.bias.row + n * parameters.bias.column)
                out_at = out + (m * parameters.out.row + n * parameters.out.column)
                corners = (bias_at, parameters.bias.address, out_at, parameters.out.address)
                lost.value |= parameters.epilogue.call(*sums, *corners, constants)
    f.exit(lost.value)


def _offset(operand: OperandParameters, row: Value, k: Value) -> Value:
    return row * operand.strides.row + (k * operand.bits >> 3) * operand.strides.column
