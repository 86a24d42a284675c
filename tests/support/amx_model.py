"""AMX's instructions as functions over eight tiles on the stack, after Intel's pseudocode.

A tile that is used unconfigured, or in a product whose shapes do not fit, comes out as NaN.
"""

import re
from contextlib import contextmanager

from fewbits.backends.cpu.jit.ir import Function, Variable
from fewbits.backends.shared.types import F32, I8, I32, I64, PTR, U8, U16, U32
from fewbits.backends.shared.values import select


def _tile(state, number):
    """Its memory, its bytes a line, and its lines."""
    number = number.to(I64)
    width, lines = (state + (16 + 2 * number)).load(U16), (state + (48 + number)).load(U8)
    return state + (64 + 1024 * number), width.to(I64), lines.to(I64)


def ldtilecfg(f):
    state, given = f.parameters(PTR, PTR)
    state.store(select(given.load(U8).eq(1), given.load(U8[64]), 0))


def tilerelease(f):
    f.parameters(PTR)[0].store(f.value(0, U8[64]))


def tilezero(f):
    memory, *_ = _tile(*f.parameters(PTR, U8))
    with f.loop(0, 1024, 64) as i:
        (memory + i).store(f.value(0, U8[64]))


def _moving(is_load):
    def move(f):
        state, number, address, stride = f.parameters(PTR, U8, PTR, I64)
        memory, width, lines = _tile(state, number)
        with f.loop(0, lines) as r, f.loop(0, width, 4) as i:
            inside, outside = memory + (64 * r + i), address + (stride * r + i)
            inside.store(outside.load(U32)) if is_load else outside.store(inside.load(U32))

    return move


def _multiplying(add_row):
    def multiply(f):
        state, *numbers = f.parameters(PTR, U8, U8, U8)
        (c, c_width, rows), (a, depth, a_rows), (b, b_width, b_rows) = (
            _tile(state, x) for x in numbers
        )
        fits = rows.eq(a_rows) & c_width.eq(b_width) & depth.eq(4 * b_rows) & c_width.eq(64)

        @contextmanager
        def steps():
            with f.loop(0, b_rows) as k:
                yield (a + (64 * m + 4 * k)).load(U32).splat(16), (b + 64 * k).load(U32[16])

        with f.loop(0, rows) as m:
            total = add_row((c + 64 * m).load(U32[16]), steps)
            (c + 64 * m).store(select(fits, total, 0x7FFFFFFF))

    return multiply


def _flushed(x):
    bits = x.view(U32)
    return select((bits & 0x7F800000).eq(0), bits & 1 << 31, bits).view(F32)


def _pairs(total, steps):
    """The even and the odd products are summed apart, from zero, and only then join the total.

    That is the Software Developer's Manual's order. The Intrinsics Guide simplifies it.
    """
    even, odd = (total.f.variable(0, F32[16]) for _ in range(2))
    with steps() as (a, b):
        even.value = _flushed(even.value + _flushed(a << 16) * _flushed(b << 16))
        odd.value = _flushed(odd.value + _flushed(a & 0xFFFF0000) * _flushed(b & 0xFFFF0000))
    return _flushed(_flushed(total) + _flushed(even.value + odd.value)).view(U32)


def _bytes(total, steps):
    total = Variable(total)
    with steps() as (a, b):
        for shift in range(0, 32, 8):
            x, y = ((each >> shift).to(U8).to(I8).to(I32) for each in (a, b))
            total.value += (x * y).to(U32)
    return total.value


_MODELS = {
    **{x.__name__: x for x in (ldtilecfg, tilerelease, tilezero)},
    **{"tileloadd64": _moving(True), "tilestored64": _moving(False)},
    **{"tdpbf16ps": _multiplying(_pairs), "tdpbssd": _multiplying(_bytes)},
}


def modelled(text, attributes):
    if "ldtilecfg" not in text:
        return text
    text = re.sub(r"(define i64 .*\{\n)", r"\1%amx = alloca [8256 x i8], align 64\n", text, count=1)
    for name, write in _MODELS.items():
        write(f := Function())
        body = (
            f.text(f"model.{name}", attributes)
            .rpartition("\n!0")[0]
            .replace("define", "define internal")
        )
        text = re.sub(rf"declare void @llvm\.x86\.{name}\(.*", lambda _, body=body: body, text)
        text = text.replace(f"call void @llvm.x86.{name}(", f"call i64 @model.{name}(ptr %amx, ")
    return text.replace("%amx, )", "%amx)")
