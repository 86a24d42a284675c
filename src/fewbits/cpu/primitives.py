"""The few operations that differ between instruction sets."""

from __future__ import annotations

from collections.abc import Sequence

from fewbits import devices
from fewbits.jit.compiler import Target
from fewbits.jit.ir import (
    BF16,
    F32,
    I8,
    I16,
    I32,
    U8,
    Operand,
    Type,
    Value,
    concat,
    fma,
    maximum,
    minimum,
    shuffle,
    unify,
)


def converts_half(target: Target) -> bool:
    """Whether float16 converts in hardware. Elsewhere LLVM would call an absent library."""
    return "f16c" in target.features or target.is_arm


def has_bf16_dot(target: Target) -> bool:
    return "avx512bf16" in target.features


def has_byte_lookup(target: Target) -> bool:
    return "avx512vbmi" in target.features


def subnormals_are_free(target: Target) -> bool:
    """Whether FMA takes subnormal operands at full speed, as measured on Zen 3."""
    return devices.AMD in target.features and target.vector_bits == 256


def multiply_add(target: Target, a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, fused wherever the hardware can."""
    if "fma" in target.features or target.is_arm:
        return fma(a, b, c)
    a, b, c = unify(a, b, c)
    return a * b + c


def bf16_dot(a: Value, b: Value, sums: Value) -> Value:
    """Add both products of each 32-bit pair of bfloat16 to a float32 lane. Subnormals flush."""
    a, b = unify(a, b)
    parts = [
        sums.f.external("llvm.x86.avx512bf16.dpbf16ps.512", F32[16], s, x.view(BF16), y.view(BF16))
        for s, x, y in zip(sums.split(16), a.split(16), b.split(16), strict=True)
    ]
    return concat(parts)


def scale_bytes(words: Value, even: int, odd: int) -> Value:
    """In each 16-bit lane, its signed low byte times `even` plus its high byte times `odd`."""
    factors = words.f.vector(U8, [even, odd] * 16)
    name = "llvm.x86.avx2.pmadd.ub.sw"
    return concat([words.f.external(name, I16[16], factors, p) for p in words.view(U8).split(32)])


def saturate_to_bytes(target: Target, integers: Value, byte: Type) -> Value:
    """Signed integers, clamped to I8 or U8."""
    f = integers.f
    if target.vector_bits != 256 or integers.type[1] != I32 or integers.type.lanes % 32:
        low, high = (-128, 127) if byte == I8 else (0, 255)
        return minimum(maximum(integers, low), high).to(byte)
    # The packs work within 128-bit halves. LLVM would restore the order after each; once will do.
    name, parts = f"llvm.x86.avx2.pack{'ss' if byte == I8 else 'us'}wb", []
    for part in integers.split(32):
        a, b, c, d = part.split(8)
        words = [f.external("llvm.x86.avx2.packssdw", I16[16], *p) for p in ((a, b), (c, d))]
        quads = f.external(name, byte[32], *words).view(I32)
        parts.append(shuffle(quads, quads, (0, 4, 1, 5, 2, 6, 3, 7)).view(byte))
    return concat(parts)


def byte_lookup(table: Sequence[int], indices: Value) -> Value:
    """Index a table of 128 bytes by the low seven bits of each of 64 bytes."""
    f = indices.f
    low, high = f.vector(U8, table[:64]), f.vector(U8, table[64:])
    return f.external("llvm.x86.avx512.vpermi2var.qi.512", U8[64], low, indices, high)
