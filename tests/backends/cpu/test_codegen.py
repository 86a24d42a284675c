"""The machine code of every tier, whether or not this host can run it."""

import re
from dataclasses import replace

import machines
import numpy as np
import pytest
from routines import routines_of

import fewbits as fb
from fewbits.arrays.devices import DEVICES
from fewbits.backends.cpu.jit import llvm, scheduler
from fewbits.backends.cpu.jit.compiler import Target

OTHERS = {
    triple: replace(DEVICES["neon"], triple=triple, features=frozenset())
    for triple in ("riscv64-unknown-linux-gnu", "powerpc64le-unknown-linux-gnu")
}


def assembly(routine):
    return llvm.assembly(machines.real_text(routine), routine.target.triple)


def workload():
    x = np.ones((40, 256), "bfloat16")
    for source, dtype in [("float32", "e4m3fn"), ("float16", "bf16"), ("float64", "fp16")]:
        fb.cast(x.astype(source), dtype)
    fb.cast(x.astype("float8_e5m2"), "int32", rounding="stochastic")
    fb.round_to(x, "e2m1", rounding="up")
    q = fb.quantize(x, "fp8-block")
    fb.linear(x, fb.pack(q), x[:, 0], activation="gelu", out_dtype="fp16")
    fb.linear(x, q, activation="silu")
    four, six = fb.quantize(x, "nvfp4"), fb.quantize(x, "mxfp6")
    fb.fuse(lambda a, b: (fb.sin(a) % b, fb.floor(a**b), fb.gelu(a).astype("int64") // 3))(x, x[0])
    fb.attention(x, x, x, mask=x[:, :40], softcap=2.0, dropout=0.5), fb.attention(x[:1], q, x)
    fb.adamw_step(x.astype("float16"), x.astype("float16"), x.copy(), x.copy(), step=1)
    fb.momentum_sgd_update(x.copy(), x.copy(), 0.1, x.copy())
    fb.momentum_sgd_update(x.copy(), x.copy(), 0.1, x.copy(), fp32_update=True)
    fb.from_layout(fb.to_layout(x, "NC1HWC0", dtype="fp16").T, dtype="e4m3fn")
    fb.layer_norm(x), fb.argmax(x, 0), fb.cumsum(x), fb.tanh(x)
    fb.dequantize(six), fb.linear(four, six), fb.linear(x, four)
    fb.linear(x, fb.pack(fb.quantize(x, "iq4_xs"), activations="int8"))
    fb.dequantize(fb.quantize(x, fb.Scheme(fb.Codebook(range(40)), (1, 8))))


@pytest.mark.quick("generic", "neon")
@pytest.mark.parametrize(
    "name", [*DEVICES, *(pytest.param(x, marks=pytest.mark.slow) for x in OTHERS)]
)
def test_code_calls_no_library(name):
    device = {**DEVICES, **OTHERS}[name]
    if name.startswith("riscv"):
        device = replace(device, cpu="generic-rv64")
    baseline = Target(device.triple)
    runtime = [make(baseline) for make in (scheduler.drain, scheduler.launch, scheduler.serve)]
    routines = routines_of(device, workload)
    assert len(routines) > 20
    for routine in routines + runtime:
        code = assembly(routine)
        called = re.findall(r"^\s+(?:callq?|bl|tail|jmp)\s+([A-Za-z_]\S*)", code, re.MULTILINE)
        addressed = re.findall(r"movabsq\s+\$([A-Za-z_]\S*),", code)
        assert not called + addressed, routine.name


@pytest.mark.parametrize(
    ("name", "kind", "wanted"),
    [
        ("neon", "fp8", ["fmla", "fcvtl"]),
        ("neon", "mxfp4", ["fmla", "tbl"]),
        ("graviton3", "bfloat16", ["bfmlalb", "bfmlalt"]),
    ],
)
def test_arm_s_inner_loops_use_the_intended_instructions(name, kind, wanted):
    dense = np.ones((64, 64), "bfloat16")
    weight = dense if kind == "bfloat16" else fb.quantize(dense, kind)
    routines = routines_of(DEVICES[name], lambda: fb.linear(dense[0], fb.pack(weight)))
    one_row, *_, many_rows = (
        max(
            re.split(r"^\.LBB\w+:", assembly(routine), flags=re.M), key=lambda b: b.count(wanted[0])
        )
        for routine in routines
        if routine.name == "tile"
    )
    assert all(instruction in one_row for instruction in wanted)
    assert many_rows.count(wanted[0]) >= 48
    assert kind == "mxfp4" or not re.search(r"q\d+, \[sp", many_rows), "a vector is spilled"


def hot_loops(code):
    """The bodies of the innermost loops that multiply."""
    loops = re.findall(r"^(\.LBB\w+):((?:\n\t.*)+?)\n\tj\w+\t\1$", code, re.MULTILINE)
    return [body for _, body in loops if re.search("vfmadd|vdpbf16ps", body)]


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("zen4", ["vdpbf16ps", "vperm[it]2b"]),
        ("avx512", ["vfmadd.*zmm", "vcvtph2ps.*zmm"]),
        ("zen3", ["vfmadd.*ymm", "vpmaddubsw"]),
        ("avx2", ["vfmadd.*ymm", "vcvtph2ps.*ymm"]),
    ],
)
def test_inner_loops_use_the_intended_instructions(name, wanted):
    def work():
        weight = fb.Quantized(np.zeros((64, 64), np.uint8), np.ones(64), "fp8")
        fb.linear(np.ones(64, "bfloat16"), fb.pack(weight))

    tiles = [routine for routine in routines_of(DEVICES[name], work) if routine.name == "tile"]
    (one_row,), *_, (panel, *parts) = (hot_loops(assembly(tile)) for tile in tiles)
    assert all(re.search(instruction, one_row) for instruction in wanted)
    for many_rows in (panel, *parts):
        assert re.search(wanted[0], many_rows)
        assert not re.search(r"mm\d+.*\(%rsp\)|\(%rsp\).*mm\d", many_rows), "a vector is spilled"


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("zen4", "vpdpbusd.*zmm"),
        ("alderlake", "vpdpbusd.*ymm"),
        ("avx512", "vpmaddubsw.*zmm"),
        ("zen3", "vpmaddubsw.*ymm"),
        ("graviton3", "smmla"),
    ],
)
def test_integer_dots_use_the_intended_instructions(name, wanted):
    def work():
        weight = fb.Quantized(np.zeros((64, 32), np.uint8), np.ones((64, 2)), "q4_0")
        fb.linear(np.ones(64, "bfloat16"), fb.pack(weight, activations="int8"))

    one_row, *_, many_rows = (x for x in routines_of(DEVICES[name], work) if x.name == "tile")
    assert re.search(wanted.replace("smmla", "sdot"), assembly(one_row))
    assert len(re.findall(wanted, assembly(many_rows))) >= 40
