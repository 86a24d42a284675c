"""Integer dot products, which add four products of bytes to each 32-bit lane.

`weights` has four bytes of one output in each lane, and `inputs` the same four bytes in all lanes.
Inputs are signed, and never -128. Every sum is exact.
"""

from __future__ import annotations

from collections.abc import Callable

from fewbits.backends.cpu.jit.compiler import Target
from fewbits.backends.cpu.jit.ir import Value, concat, shuffle
from fewbits.backends.shared.types import I8, I16, I32, U64


def _by_register(target: Target, operation: Callable[..., Value], *vectors: Value) -> Value:
    parts = (x.split(target.vector_bits // x.type.bits) for x in vectors)
    return concat([operation(*each) for each in zip(*parts, strict=True)])


def _x86(target: Target, name: str, lane_bits: int, *vectors: Value) -> Value:
    """One of the intrinsics that AVX2 has, and AVX-512 under another name."""
    wide = {"pmadd.ub.sw": "pmaddubs.w", "pmadd.wd": "pmaddw.d"}
    full = (
        f"llvm.x86.avx512.{wide[name]}.512"
        if target.vector_bits == 512
        else f"llvm.x86.avx2.{name}"
    )
    result = (I16 if lane_bits == 16 else I32)[target.vector_bits // lane_bits]
    return _by_register(target, lambda *parts: parts[0].f.external(full, result, *parts), *vectors)


def vnni(target: Target, sums: Value, weights: Value, inputs: Value) -> Value:
    """x86's `vpdpbusd`, for unsigned weights."""
    name, type = f"llvm.x86.avx512.vpdpbusd.{target.vector_bits}", I32[target.vector_bits // 32]
    return _by_register(target, lambda *x: sums.f.external(name, type, *x), sums, weights, inputs)


def pairs(target: Target, weights: Value, inputs: Value) -> Value:
    """x86's `pmaddubsw`: int16 sums of two products each. Unsigned weights up to 128 are safe."""
    return _x86(target, "pmadd.ub.sw", 16, weights.view(I8), inputs.view(I8))


def signed_pairs(target: Target, weights: Value, inputs: Value) -> Value:
    """`pairs` for signed weights, whose signs are moved to the inputs."""
    f, weights, inputs = weights.f, weights.view(I8), inputs.view(I8)
    if target.vector_bits == 512:
        signed = (weights < 0).choose(-inputs, inputs)
    else:
        name = "llvm.x86.avx2.psign.b"
        signed = _by_register(target, lambda *x: f.external(name, I8[32], *x), inputs, weights)
    return pairs(target, (weights < 0).choose(-weights, weights), signed)


def widened(target: Target, halves: Value) -> Value:
    """The sum of the two int16 in each 32-bit lane."""
    return _x86(target, "pmadd.wd", 32, halves, halves.constant(1))


def sdot(target: Target, sums: Value, weights: Value, inputs: Value) -> Value:
    """Arm's `sdot`, for signed weights."""
    name, operands = "llvm.aarch64.neon.sdot.v4i32.v16i8", (sums, weights.view(I8), inputs.view(I8))
    return _by_register(target, lambda *x: sums.f.external(name, I32[4], *x), *operands)


def smmla(target: Target, sums: Value, weights: Value, inputs: Value) -> Value:
    """Arm's `smmla`. In each register, two rows of eight inputs meet two outputs' eight weights.

    The four sums are those of the first row, and then those of the second.
    """
    name, operands = (
        "llvm.aarch64.neon.smmla.v4i32.v16i8",
        (sums, inputs.view(I8), weights.view(I8)),
    )
    return _by_register(target, lambda *x: sums.f.external(name, I32[4], *x), *operands)


def rows_of_pairs(sums: Value) -> list[Value]:
    """The two rows of `smmla`'s sums."""
    halves = sums.view(U64)
    return [shuffle(halves, halves, range(i, halves.type.lanes, 2)).view(I32) for i in (0, 1)]


def portable(target: Target, sums: Value, weights: Value, inputs: Value) -> Value:
    """For signed weights, by int16 multiplies, which hold the sum of two products."""
    (a, b), (x, y) = (((v.view(I16) << 8) >> 8, v.view(I16) >> 8) for v in (weights, inputs))
    halves = (a * x + b * y).view(I32)
    return sums + ((halves << 16) >> 16) + (halves >> 16)
