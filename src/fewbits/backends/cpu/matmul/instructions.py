"""The instructions that multiply and accumulate. A new one is one more entry in `INSTRUCTIONS`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from fewbits.arrays.devices import AMD, Device
from fewbits.backends.cpu import primitives
from fewbits.backends.cpu.decode import decode, decode_to_bfloat16
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Value
from fewbits.backends.cpu.matmul.scaling import Scaling, form_of, scaling_of
from fewbits.backends.cpu.tiers import AMX_BF16, AVX512_BF16, NEON_BF16, TIERS, Tier
from fewbits.backends.shared.types import F32, F64, U16, U32
from fewbits.formats.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType, holds
from fewbits.plan.calls import Matmul
from fewbits.plan.orientation import orient, rounds_input


class Instruction:
    """The float32 multiply-add, which every tier has. The others override what differs."""

    description = "float32 multiply-adds"
    operands: DType = FLOAT32
    accumulator, lane = FLOAT32, F32
    group = 1  # values of K in one lane
    segment = 256  # values of K that are summed before they are added to the totals
    tiers: tuple[Tier, ...] = TIERS
    is_matrix = False  # whether it multiplies whole tiles, in registers of their own

    def refuses(self, call: Matmul, device: Device) -> list[str]:
        return call.objections()

    def is_foreign(self, call: Matmul) -> bool:
        """Whether it is for another kind of product, so that its refusal is not worth listing."""
        return False

    def accumulate(self, target: Target, a: Value, b: Value, sums: Value) -> Value:
        return primitives.multiply_add(target, a, b, sums)

    def from_codes(self, target: Target, codes: Value, dtype: DType) -> Value:
        """Operands from codes that run along K."""
        return decode(target, codes, dtype, self.accumulator)

    def from_row(self, values: Value) -> Value:
        """Operands from float32 values that run along K, and that `operands` holds exactly."""
        return values.to(self.lane)

    def from_columns(self, vectors: Iterator[Value]) -> Iterator[Value]:
        """Operands from float32 vectors of outputs, of which there is one for each value of K."""
        return (vector.to(self.lane) for vector in vectors)


class _Float64(Instruction):
    description = "float64 multiply-adds"
    operands, accumulator, lane = FLOAT64, FLOAT64, F64


class _Bfloat16Dot(Instruction):
    """AVX-512's `vdpbf16ps`, which adds two products to each float32 lane."""

    description, operands, lane, group = "bfloat16 dot products", BFLOAT16, U32, 2
    segment, tiers = 512, (AVX512_BF16,)

    def is_foreign(self, call: Matmul) -> bool:
        return rounds_input(call)

    def refuses(self, call: Matmul, device: Device) -> list[str]:
        reasons, (oriented, swapped) = call.objections(), orient(call)
        if self.is_matrix:
            reasons += ["it has under 16 rows or outputs"] * (min(oriented.out.shape[-2:]) < 16)
        elif "avx512bf16" in device.features and AMD not in device.features:
            reasons.append("on Intel cores the bfloat16 dot product is no faster than FMA")
        if rounds_input(call):
            return [*reasons, "the weight was packed for integer dot products"]
        for name, operand, is_weight in (("a", call.a, swapped), ("b", call.b, not swapped)):
            form, dtype = form_of(operand), operand.codes.dtype
            scaling = scaling_of(form, BFLOAT16, is_weight, blocks=form.panels is not None)
            if not holds(BFLOAT16, dtype):
                kind = textwrap.shorten(str(dtype), 40, placeholder=" ...])")  # a codebook is long
                reasons.append(f"{name} is {kind}, which bfloat16 does not hold")
            elif scaling in (Scaling.CODES, Scaling.STAGED):
                if not form.scales_within_bfloat16:
                    reasons.append(f"bfloat16 does not hold {name}'s codes times its scales")
                elif is_weight and scaling is Scaling.STAGED:
                    reasons.append(f"{name}'s blocks are not runs of 16, 32 or 64 along K")
        return reasons

    def accumulate(self, target: Target, a: Value, b: Value, sums: Value) -> Value:
        return primitives.bf16_dot(target, a, b, sums)

    def from_codes(self, target: Target, codes: Value, dtype: DType) -> Value:
        return decode_to_bfloat16(target, codes, dtype).view(U32)

    def from_row(self, values: Value) -> Value:
        return (values.view(U32) >> 16).to(U16).view(U32)

    def from_columns(self, vectors: Iterator[Value]) -> Iterator[Value]:
        return (even.view(U32) >> 16 | next(vectors).view(U32) & 0xFFFF0000 for even in vectors)


class _Bfloat16Tiles(_Bfloat16Dot):
    """AMX's `tdpbf16ps`. It sums in an order of its own, so a row alone has other last bits."""

    description, tiers, is_matrix = "bfloat16 tile products (tdpbf16ps)", (AMX_BF16,), True


class _Bfloat16Widening(_Bfloat16Dot):
    """Arm's `bfmlalb` and `bfmlalt`: two widening multiply-adds in place of one dot product."""

    tiers = (NEON_BF16,)

    def refuses(self, call: Matmul, device: Device) -> list[str]:
        reasons = super().refuses(call, device)
        if orient(call)[0].b.codes.dtype != BFLOAT16:
            reasons.append("a weight that is not bfloat16 decodes to float32 in fewer steps")
        return reasons


FLOAT32_FMA, FLOAT64_FMA = Instruction(), _Float64()
INSTRUCTIONS = [
    _Bfloat16Tiles(),
    _Bfloat16Widening(),
    _Bfloat16Dot(),
    FLOAT32_FMA,
]  # the best first
