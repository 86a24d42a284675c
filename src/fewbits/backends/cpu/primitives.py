"""The few operations that differ between instruction sets."""

from __future__ import annotations

from collections.abc import Sequence

from fewbits.arrays import devices
from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Value, ValueLike, concat, fma, shuffle, unify
from fewbits.backends.shared.types import BF16, F32, I8, I16, I32, U8, Type


def panel_width(target: Target) -> int:
    """Outputs side by side: two registers of float32, or four where there are 32 of them."""
    return target.registers // 8 * target.vector_bits // 32


def converts_half(target: Target) -> bool:
    """Whether float16 converts in hardware. Elsewhere LLVM would call an absent library."""
    return "f16c" in target.features or target.is_arm


def has_fma(target: Target) -> bool:
    return "fma" in target.features or target.is_arm


def has_bf16_dot(target: Target) -> bool:
    return not target.features.isdisjoint(("avx512bf16", "bf16"))


def has_byte_lookup(target: Target) -> bool:
    return "avx512vbmi" in target.features


def subnormals_are_free(target: Target) -> bool:
    """Whether FMA takes subnormal operands at full speed, as measured on Zen 3."""
    return devices.AMD in target.features and target.vector_bits == 256


def multiply_add(target: Target, a: ValueLike, b: ValueLike, c: ValueLike) -> Value:
    """a * b + c, fused wherever the hardware can."""
    if has_fma(target):
        return fma(a, b, c)
    a, b, c = unify(a, b, c)
    return a * b + c


def bf16_dot(target: Target, a: Value, b: Value, sums: Value) -> Value:
    """Add both products of each 32-bit pair of bfloat16 to a float32 lane.

    On x86 subnormals flush. Arm has two widening multiply-adds instead, which round as any other.
    """
    a, b = unify(a, b)
    if target.is_arm:
        for name in ("llvm.aarch64.neon.bfmlalb", "llvm.aarch64.neon.bfmlalt"):
            triples = zip(sums.split(4), a.split(4), b.split(4), strict=True)
            sums = concat(
                [s.f.external(name, F32[4], s, x.view(BF16), y.view(BF16)) for s, x, y in triples]
            )
        return sums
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


def pack_to_bytes(target: Target, integers: Value, byte: Type) -> Value | None:
    """Signed integers, clamped to I8 or U8, if x86's packs can do it."""
    f, lanes = integers.f, target.vector_bits // 32
    if lanes == 4 or integers.type[1] != I32 or integers.type.lanes % (4 * lanes):
        return None
    # The packs work within 128-bit parts. LLVM would restore the order after each; once will do.
    name, parts = "llvm.x86.avx2.pack{}" if lanes == 8 else "llvm.x86.avx512.pack{}.512", []
    order = [4 * j + i for i in range(4) for j in range(lanes // 4)]
    for part in integers.split(4 * lanes):
        a, b, c, d = part.split(lanes)
        words = [f.external(name.format("ssdw"), I16[2 * lanes], *p) for p in ((a, b), (c, d))]
        packed = f.external(name.format("sswb" if byte == I8 else "uswb"), byte[4 * lanes], *words)
        parts.append(shuffle(packed.view(I32), packed.view(I32), order).view(byte))
    return concat(parts)


def has_float_lookup(target: Target, entries: int, lanes: int) -> bool:
    """Whether registers can hold a table of that many float32, for a vector of that many lanes."""
    most = {512: 32, 256: 16}.get(target.vector_bits, 0)
    return entries <= most and lanes >= target.vector_bits // 32


def float_lookup(target: Target, table: Sequence[float], indices: Value) -> Value:
    """Index a table, whose length is a power of two, by the low bits of each 32-bit lane."""
    f, lanes = indices.f, target.vector_bits // 32
    entries = [*table] * max(1, lanes // len(table))
    low, high, type = f.vector(F32, entries[:lanes]), f.vector(F32, entries[-lanes:]), F32[lanes]
    one = "llvm.x86.avx512.permvar.sf.512" if lanes == 16 else "llvm.x86.avx2.permps"

    def look_up(i: Value) -> Value:
        if len(entries) == lanes:
            return f.external(one, type, low, i)
        if lanes == 16:
            return f.external("llvm.x86.avx512.vpermi2var.ps.512", type, low, i, high)
        is_high = (i << 28).to(I32) < 0
        return is_high.choose(f.external(one, type, high, i), f.external(one, type, low, i))

    return concat([look_up(part) for part in indices.split(lanes)])


def has_nibble_lookup(target: Target) -> bool:
    return target.vector_bits >= 256 or target.has_neon


def nibble_lookup(target: Target, table: Sequence[int], indices: Value) -> Value:
    """Index a table of 16 bytes by bytes below 16."""
    f, size = indices.f, target.vector_bits // 8
    name = {
        16: "llvm.aarch64.neon.tbl1.v16i8",
        32: "llvm.x86.avx2.pshuf.b",
        64: "llvm.x86.avx512.pshuf.b.512",
    }[size]
    repeated = f.vector(U8, [*table] * (size // 16))
    return concat([f.external(name, U8[size], repeated, i) for i in indices.split(size)])


def byte_lookup(table: Sequence[int], indices: Value) -> Value:
    """Index a table of 128 bytes by the low seven bits of each of 64 bytes."""
    f = indices.f
    low, high = f.vector(U8, table[:64]), f.vector(U8, table[64:])
    return f.external("llvm.x86.avx512.vpermi2var.qi.512", U8[64], low, indices, high)
