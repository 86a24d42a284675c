"""What this machine can do at best, measured with loops that do nothing else."""

import struct
from functools import cache, partial

import numpy as np

import fewbits as fb
from fewbits.backends.cpu import dots, tiers
from fewbits.backends.cpu.jit.compiler import host, routine
from fewbits.backends.cpu.jit.pool import Job
from fewbits.backends.cpu.primitives import bf16_dot, has_bf16_dot, multiply_add
from fewbits.backends.shared.types import F32, I32, I64, PTR, U32

_CHUNK = 1 << 20
_SIZE = 256 * _CHUNK
_STEPS = 1 << 18


def _target(candidates=tiers.TIERS):
    return next(tier for tier in candidates if not tier.refuses(host())).target(host())


@routine
def _move(f, target, streams, copy):
    arguments, _, task, scratch = f.parameters(PTR, PTR, I64, PTR)
    source, out = ((arguments + offset).load(PTR) + task * _CHUNK for offset in (0, 8))
    seen = [f.variable(0, U32[16]) for _ in range(streams)]
    with f.loop(0, _CHUNK // streams, 64) as i:
        for stream, bits in enumerate(seen):
            offset = i + stream * (_CHUNK // streams)
            (source + (offset + 4096 // streams)).prefetch()
            line = (source + offset).load(U32[16])
            bits.value |= line
            if copy:
                (out + offset).stream(line)
    for stream, bits in enumerate(seen):
        (scratch + 64 * stream).store(bits.value)


@routine
def _multiply(f, target):
    _, _, _, scratch = f.parameters(PTR, PTR, I64, PTR)
    lanes = target.vector_bits // 32
    x = (scratch + 4096).load(F32[lanes])
    sums = [f.variable(i, F32[lanes]) for i in range(24 if lanes == 16 else 12)]
    with f.loop(0, _STEPS):
        for total in sums:
            if has_bf16_dot(target):
                total.value = bf16_dot(target, x.view(U32), x.view(U32), total.value)
            else:
                total.value = multiply_add(target, x, total.value, x)
    for i, total in enumerate(sums):
        (scratch + 64 * i).store(total.value)


@cache
def _memory():
    raw = np.ones(2 * _SIZE + 64, np.uint8)
    start = raw.ctypes.data + -raw.ctypes.data % 64
    return raw, struct.pack("QQ", start, start + _SIZE)


def _runner(task, tasks, arguments=b""):
    return partial(
        Job(task.address, b"", tasks, nanoseconds=1e12, scratch_size=8192).run, arguments
    )


def bandwidth(copy):
    """(loop, bytes moved) pairs for loops that read memory and, with `copy`, also write it."""
    tasks, (_, arguments) = _SIZE // _CHUNK, _memory()
    ways = [(streams, False) for streams in (1, 2, 4)] + [(1, True), (2, True)] * copy
    return [
        (_runner(_move(_target(), *way), tasks, arguments), _SIZE * (1 + way[1])) for way in ways
    ]


def arithmetic(bf16):
    """(loop, operations) pairs for float32 multiply-adds and, with `bf16`, the bf16 dot if any."""
    target = _target([tiers.AVX512_BF16] * bf16 + list(tiers.TIERS))
    fallback = [] if not has_bf16_dot(target) else arithmetic(bf16=False)
    lanes, tasks = target.vector_bits // 32, 16 * fb.get_num_threads()
    per_step = (24 if lanes == 16 else 12) * lanes * (4 if has_bf16_dot(target) else 2)
    return [(_runner(_multiply(target), tasks), tasks * _STEPS * per_step), *fallback]


@routine
def _dot(f, target):
    _, _, _, scratch = f.parameters(PTR, PTR, I64, PTR)
    type, has_vnni = I32[target.vector_bits // 32], any("vnni" in x for x in target.features)
    x = (scratch + 4096).load(type)
    sums = [f.variable(i, type) for i in range(12)]
    with f.loop(0, _STEPS):
        for total in sums:
            if has_vnni:
                total.value = dots.vnni(target, total.value, x, x)
            else:
                total.value = dots.pairs(target, total.value, x).view(I32)
    for i, total in enumerate(sums):
        (scratch + 64 * i).store(total.value)


def integer():
    """(loop, operations) pairs for x86's byte products. `pmaddubsw` is not charged for adds."""
    target, tasks = (
        _target([tiers.AVX512_VNNI, tiers.AVX_VNNI, *tiers.TIERS]),
        16 * fb.get_num_threads(),
    )
    operations = tasks * _STEPS * 12 * target.vector_bits // 4
    return [(_runner(_dot(target), tasks), operations)] if target.vector_bits >= 256 else []
