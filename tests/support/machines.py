"""Every tier on any host with AVX2.

A tier that the host lacks is *modelled*: its IR is compiled for the host's baseline, with each
AVX-512 intrinsic replaced by a definition that follows Intel's pseudocode. That checks the logic,
tile shapes and extents of its kernels, but not its masked tails, or its machine code.
"""

import platform
import re
from dataclasses import replace

import amx_model

from fewbits.arrays.devices import AMD, AMX, AVX2, AVX512, NEON
from fewbits.backends.cpu.jit.compiler import Routine, host
from fewbits.backends.cpu.jit.ir import Function

MACHINES = {
    "generic": frozenset(),
    "avx2": AVX2,
    "avx2-amd": AVX2 | {AMD},
    "avx512": AVX512,
    "avx512-bf16": AVX512 | {AMD, "avx512bf16"},
    "avx512-bf16-vbmi": AVX512 | {AMD, "avx512bf16", "avx512vbmi"},
}
# Those that differ from the above only in their integer dot products.
WITH_DOTS = {"avx512-vnni": AVX512 | {"avx512vnni"}, "avx-vnni": AVX2 | {"avxvnni"}}
IS_ARM = platform.machine() in ("aarch64", "arm64")
if IS_ARM:
    MACHINES = {"generic": frozenset(), "neon": NEON, "neon-bf16": NEON | {"bf16"}}
    WITH_DOTS = {"neon-dot": NEON | {"dotprod"}, "neon-i8mm": NEON | {"dotprod", "i8mm"}}
EVERY = MACHINES | WITH_DOTS
# It takes only products of 16 rows or more, so it has tests of its own.
WITH_AMX = AVX512 | AMX | {"avx512bf16", "avx512vbmi", "avx512vnni"}


def device(name):
    return replace(host(), features=EVERY[name], cap=None)


def with_amx():
    return replace(host(), features=WITH_AMX, cap=None)


def is_native(name):
    return EVERY[name] - {AMD} <= host().features


def _flush(name):
    return f"""
      %{name}.bits = bitcast <16 x float> %{name} to <16 x i32>
      %{name}.field = and <16 x i32> %{name}.bits, splat (i32 2139095040)
      %{name}.tiny = icmp eq <16 x i32> %{name}.field, zeroinitializer
      %{name}.flushed = select <16 x i1> %{name}.tiny, <16 x float> zeroinitializer,
                                                       <16 x float> %{name}"""


def _half_step(half, before, after):
    picks = ", ".join(f"i32 {2 * i + half}" for i in range(16))
    operands = "".join(
        f"""
      %{x}{half}.h = shufflevector <32 x i16> %{x}.w, <32 x i16> poison, <16 x i32> <{picks}>
      %{x}{half}.z = zext <16 x i16> %{x}{half}.h to <16 x i32>
      %{x}{half}.s = shl <16 x i32> %{x}{half}.z, splat (i32 16)
      %{x}{half} = bitcast <16 x i32> %{x}{half}.s to <16 x float>{_flush(f"{x}{half}")}"""
        for x in "ab"
    )
    return f"""{operands}{_flush(before)}
      %p{half} = fmul <16 x float> %a{half}.flushed, %b{half}.flushed
      %{after} = fadd <16 x float> %p{half}, %{before}.flushed"""


_MODELS = {
    "llvm.x86.avx512bf16.dpbf16ps.512": f"""
    define internal <16 x float> @NAME(<16 x float> %sum, <32 x i16> %a.w, <32 x i16> %b.w) ATTRS {{
      {_half_step(1, "sum", "odd")}{_half_step(0, "odd", "even")}{_flush("even")}
      ret <16 x float> %even.flushed
    }}""",
    "llvm.x86.avx512.vpermi2var.qi.512": """
    define internal <64 x i8> @NAME(<64 x i8> %low, <64 x i8> %indices, <64 x i8> %high) ATTRS {
    entry:
      %table = alloca [128 x i8]
      %lanes = alloca [64 x i8]
      %upper = getelementptr i8, ptr %table, i64 64
      store <64 x i8> %low, ptr %table, align 1
      store <64 x i8> %high, ptr %upper, align 1
      store <64 x i8> %indices, ptr %lanes, align 1
      br label %loop
    loop:
      %i = phi i64 [0, %entry], [%next, %loop]
      %lane = getelementptr i8, ptr %lanes, i64 %i
      %index = load i8, ptr %lane
      %seven = and i8 %index, 127
      %entry.at = getelementptr i8, ptr %table, i8 %seven
      %value = load i8, ptr %entry.at
      store i8 %value, ptr %lane
      %next = add i64 %i, 1
      %more = icmp ult i64 %next, 64
      br i1 %more, label %loop, label %done
    done:
      %result = load <64 x i8>, ptr %lanes, align 1
      ret <64 x i8> %result
    }""",
}


def _lanes(indices):
    return f"<{len(indices)} x i32> <{', '.join(f'i32 {i}' for i in indices)}>"


def _pack(bits, low, high):
    """Saturate, and take 128 bits of each operand in turn."""
    lanes, part = 512 // bits, 128 // bits
    order = [i + j + k for i in range(0, lanes, part) for j in (0, lanes) for k in range(part)]
    half, both, narrow = (f"<{n * lanes} x i{bits // d}>" for n, d in ((1, 1), (2, 1), (2, 2)))
    return f"""
    define internal {narrow} @NAME({half} %a, {half} %b) ATTRS {{
      %x = shufflevector {half} %a, {half} %b, {_lanes(order)}
      %below = icmp slt {both} %x, splat (i{bits} {low})
      %above = icmp sgt {both} %x, splat (i{bits} {high})
      %y = select <{2 * lanes} x i1> %below, {both} splat (i{bits} {low}), {both} %x
      %z = select <{2 * lanes} x i1> %above, {both} splat (i{bits} {high}), {both} %y
      %result = trunc {both} %z to {narrow}
      ret {narrow} %result
    }}"""


def _permute(size):
    second = ", <16 x float> %high" * (size == 32)
    lookups = "".join(
        f"""
      %i{i} = extractelement <16 x i32> %low.bits, i32 {i}
      %at{i} = getelementptr float, ptr %table, i32 %i{i}
      %v{i} = load float, ptr %at{i}
      %r{i} = insertelement <16 x float> {f"%r{i - 1}" if i else "poison"}, float %v{i}, i32 {i}"""
        for i in range(16)
    )
    return f"""
    define internal <16 x float> @NAME(<16 x float> %low, <16 x i32> %indices{second}) ATTRS {{
      %table = alloca [32 x float]
      %upper = getelementptr float, ptr %table, i32 16
      store <16 x float> %low, ptr %table, align 4
      store <16 x float> {"%high" if second else "%low"}, ptr %upper, align 4
      %low.bits = and <16 x i32> %indices, splat (i32 31){lookups}
      ret <16 x float> %r15
    }}"""


def _products(size, lane, group, first="zext"):
    """In each lane of the result, the sum of `group` products. It is kept in 32 bits."""
    count = size // lane
    whole, wide, sums = f"<{count} x i{lane}>", f"<{count} x i32>", f"<{count // group} x i32>"
    text = f"""
      %x = {first} {whole} %a.lanes to {wide}
      %y = sext {whole} %b.lanes to {wide}
      %p = mul {wide} %x, %y
      %s0 = add {sums} zeroinitializer, zeroinitializer"""
    for i in range(group):
        text += f"""
      %p{i} = shufflevector {wide} %p, {wide} poison, {_lanes(range(i, count, group))}
      %s{i + 1} = add {sums} %s{i}, %p{i}"""
    return text


def _vnni(size):
    words, octets = f"<{size // 32} x i32>", f"<{size // 8} x i8>"
    return f"""
    define internal {words} @NAME({words} %sum, {words} %a, {words} %b) ATTRS {{
      %a.lanes = bitcast {words} %a to {octets}
      %b.lanes = bitcast {words} %b to {octets}{_products(size, 8, 4)}
      %result = add {words} %sum, %s4
      ret {words} %result
    }}"""


_SHUFFLE_BYTES = f"""
    define internal <64 x i8> @NAME(<64 x i8> %table, <64 x i8> %indices) ATTRS {{
      %t = shufflevector <64 x i8> %table, <64 x i8> poison, {_lanes(range(32))}
      %u = shufflevector <64 x i8> %table, <64 x i8> poison, {_lanes(range(32, 64))}
      %i = shufflevector <64 x i8> %indices, <64 x i8> poison, {_lanes(range(32))}
      %j = shufflevector <64 x i8> %indices, <64 x i8> poison, {_lanes(range(32, 64))}
      %low = call <32 x i8> @llvm.x86.avx2.pshuf.b(<32 x i8> %t, <32 x i8> %i)
      %high = call <32 x i8> @llvm.x86.avx2.pshuf.b(<32 x i8> %u, <32 x i8> %j)
      %result = shufflevector <32 x i8> %low, <32 x i8> %high, {_lanes(range(64))}
      ret <64 x i8> %result
    }}"""

_MODELS |= {
    "llvm.x86.avx512.vpdpbusd.256": _vnni(256),
    "llvm.x86.avx512.vpdpbusd.512": _vnni(512),
    "llvm.x86.avx512.pshuf.b.512": _SHUFFLE_BYTES,
    "llvm.x86.avx512.pmaddubs.w.512": f"""
    define internal <32 x i16> @NAME(<64 x i8> %a.lanes, <64 x i8> %b.lanes) ATTRS {{
      {_products(512, 8, 2)}
      %above = call <32 x i32> @llvm.smax.v32i32(<32 x i32> %s2, <32 x i32> splat (i32 -32768))
      %within = call <32 x i32> @llvm.smin.v32i32(<32 x i32> %above, <32 x i32> splat (i32 32767))
      %result = trunc <32 x i32> %within to <32 x i16>
      ret <32 x i16> %result
    }}""",
    "llvm.x86.avx512.pmaddw.d.512": f"""
    define internal <16 x i32> @NAME(<32 x i16> %a.lanes, <32 x i16> %b.lanes) ATTRS {{
      {_products(512, 16, 2, "sext")}
      ret <16 x i32> %s2
    }}""",
    "llvm.x86.avx512.packssdw.512": _pack(32, -32768, 32767),
    "llvm.x86.avx512.packsswb.512": _pack(16, -128, 127),
    "llvm.x86.avx512.packuswb.512": _pack(16, 0, 255),
    "llvm.x86.avx512.permvar.sf.512": _permute(16),
    "llvm.x86.avx512.vpermi2var.ps.512": _permute(32),
}

real_text = Routine.text


def _text(routine):
    target = routine.target
    if target.triple != host().triple or target.features <= host().features:
        return real_text(routine)
    runnable = replace(target, features=target.features & host().features)
    routine.write(function := Function(runnable.mask_bits))
    text = function.text(routine.name, target.attributes())
    if "avx512f" not in host().features:
        runnable = replace(runnable, vector_bits=min(256, target.vector_bits))
    text = text.replace(target.attributes(), runnable.attributes())
    if target.features - {AMD} <= host().features:
        return text
    text = amx_model.modelled(text, runnable.attributes())
    for name, model in _MODELS.items():
        if "avx512f" in host().features and not re.search(r"bf16|\.qi\.|vpdpbusd", name):
            continue
        stand_in = name.replace("llvm.", "model.")
        definition = model.replace("NAME", stand_in).replace("ATTRS", runnable.attributes())
        text = re.sub(rf"declare [^\n]*@{re.escape(name)}\([^\n]*", definition, text)
        text = text.replace(f"@{name}(", f"@{stand_in}(")
    return text.replace("x bfloat>", "x i16>")


def can_run(name):
    """Modelling needs the host to have FMA and float16 conversion, or LLVM would call libraries."""
    return name in EVERY and (is_native(name) or host().features >= AVX2)


def install():
    Routine.text = _text
