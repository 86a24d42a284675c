"""What the matmul kernels share: loading and decoding the two operands, and the epilogue."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fewbits.arrays.operands import Operand
from fewbits.backends.gpu.isa import GpuIsa, half_pair
from fewbits.backends.gpu.language import Program, Tile, interleave
from fewbits.backends.gpu.launch import GpuLaunch, float_argument
from fewbits.backends.gpu.memory import Strided, Window, extent_of, strided
from fewbits.backends.gpu.scales import Blocks, spread
from fewbits.backends.shared.decode import decode
from fewbits.backends.shared.encode import encode
from fewbits.backends.shared.evaluate import activate
from fewbits.backends.shared.types import U32, U64, Type, float_type
from fewbits.formats.dtypes import E2M1, FLOAT16, FLOAT32, FLOAT64, Format
from fewbits.formats.rounding import for_store
from fewbits.plan import orientation
from fewbits.plan.calls import Matmul
from fewbits.plan.launches import Commands, bound


class GpuOperand(NamedTuple):
    """An operand of shape (*batch, rows, K), and the name that its slots begin with."""

    name: str
    operand: Operand

    @property
    def block(self) -> int | None:
        """The length of a block along K, if the scales change along it."""
        scales = self.operand.scales
        changes = scales and scales.block[-1] < self.operand.codes.shape[-1]
        return scales.block[-1] if scales and changes else None

    def array(self, f: Program, element: Type | None = None) -> Strided:
        return strided(f, self.name, self.operand.codes, element=element)

    def codes(self, window: Window, element: Type | None = None) -> Tile:
        operand, array = self.operand, self.array(window.f, element)
        if not operand.sub_byte:
            return array.load(window)
        if not operand.flipped:
            return array.load_bits(window, operand.codes.dtype.bits)
        *batch, row, column = array.strides
        stored = Strided(array.pointer, (*batch, column, row))
        return stored.load_bits(window.transposed(), operand.codes.dtype.bits).transposed()

    def scales(self, window: Window) -> Tile:
        """In float32, one for each run of the window, without the global factors."""
        f, scales = window.f, self.operand.scales
        assert scales
        codes = Blocks(window, scales.block).load(strided(f, f"{self.name}_grid", scales.grid))
        return decode(GpuIsa(f.gpu), codes, scales.format, FLOAT32)

    def globals(self, f: Program) -> tuple[Tile, Tile]:
        return float_argument(f, f"{self.name}_factor"), float_argument(f, f"{self.name}_divisor")

    def values(self, window: Window, work: Format, fold: bool) -> Tile:
        """The decoded values, times their scales if `fold` is set or `work` is float64."""
        if not self.operand.scales or not (fold or work == FLOAT64):
            return self._decoded(window, work)
        scales = self.scales(window)
        if work == FLOAT64:
            factor, divisor = self.globals(window.f)
            scales = scales * factor / divisor
        return (self._decoded(window, FLOAT32) * spread(scales, window.shape)).to(float_type(work))

    def _decoded(self, window: Window, work: Format) -> Tile:
        operand, dtype = self.operand, self.operand.codes.dtype
        nibbles = operand.sub_byte and dtype == E2M1 and not operand.flipped
        if not nibbles or window.columns.length % 2:
            return decode(GpuIsa(window.f.gpu), self.codes(window), dtype, work)
        pairs = self.array(window.f).load(window._replace(columns=window.columns.in_runs(2)))
        halves = half_pair(pairs.to(U32) * 0x1001, E2M1, 0)
        return interleave(halves) * 2.0 ** (FLOAT16.bias - E2M1.bias)

    def remaining_scale(self, window: Window) -> Tile | None:
        """Each row's scale that is constant along K, as a column, for the epilogue to apply."""
        if not self.operand.scales:
            return None
        factor, divisor = self.globals(window.f)
        if self.block:
            return (factor / divisor).broadcast((1, 1))
        zero = factor.constant(0, window.rows.number.type)
        first = replace(window.columns, number=zero, count=1, length=1)
        return spread(self.scales(window._replace(columns=first)) * factor / divisor, window.shape)


def _with_strides(operand: Operand) -> Operand:
    """A packed weight as a strided array, since on a GPU it is only rows, perhaps padded."""
    if not operand.panels:
        return operand
    *batch, rows, columns = operand.stored.shape
    size = operand.codes.dtype.itemsize
    _, steps, _, group = operand.panels.placement(rows, columns).stored
    strides = (steps * group * size, size)[:: -1 if operand.flipped else 1]
    codes = replace(operand.codes, strides=(0,) * len(batch) + strides, aligned=True)
    return replace(operand, codes=codes, panels=None)


class Product(NamedTuple):
    """`left @ right.T`. The left has more rows, so it is the weight unless the batch is huge."""

    call: Matmul
    names: tuple[str, str]

    @staticmethod
    def of(call: Matmul) -> Product:
        call = replace(call, a=_with_strides(call.a), b=_with_strides(call.b))
        call, swap = orientation.orient(call)
        product = Product(call, ("b", "a") if swap else ("a", "b"))
        return product.swapped() if call.out.shape[-2] <= call.out.shape[-1] else product

    def swapped(self) -> Product:
        return Product(orientation.swapped(self.call), self.names[::-1])

    @property
    def sides(self) -> tuple[GpuOperand, GpuOperand]:
        return GpuOperand(self.names[0], self.call.a), GpuOperand(self.names[1], self.call.b)

    @property
    def k(self) -> int:
        return self.call.a.codes.shape[-1]

    @property
    def extent(self) -> int:
        a, b = self.call.a, self.call.b
        grids = (operand.scales.grid for operand in (a, b) if operand.scales)
        return extent_of(a.codes, b.codes, self.call.bias, self.call.out, *grids)

    @property
    def constants(self) -> dict[str, int]:
        """The bits of the activation's constants, which are arguments so as not to recompile."""
        found = self.call.activation.constants if self.call.activation else []
        return {f"constant{i}": bits for i, bits in enumerate(found)}

    def epilogue(self, window: Window, sums: Tile) -> None:
        """Apply the remaining scales, the bias and the activation, narrow once, and store."""
        f, call, work = sums.f, self.call, self.call.accumulator
        isa, (left, right) = GpuIsa(f.gpu), self.sides
        if work == FLOAT32 and self.k:
            if (scale := left.remaining_scale(window)) is not None:
                sums *= scale
            if (scale := right.remaining_scale(window.transposed())) is not None:
                sums *= scale.transposed()
        z = sums * float_argument(f, "scale", wide=work == FLOAT64)
        if call.bias:
            z += decode(isa, strided(f, "bias", call.bias).load(window), call.bias.dtype, work)
        if call.activation:
            scalars = [f.argument(name, U64) for name in self.constants]
            z = activate(isa, call.activation.without_constants(), z, scalars)
            z = z.broadcast(window.shape)
        codes = encode(isa, z, call.out.dtype, for_store(call.out.dtype))
        strided(f, "out", call.out).store(window, codes)

    def launch(self, f: Program) -> Commands:
        return bound([GpuLaunch.of(f, self.call.home)], **self.constants)
