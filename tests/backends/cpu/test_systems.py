"""The code for Windows and for macOS on Arm, checked on any host."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, c_int64
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness import run_python
from routines import routines_of
from test_codegen import assembly, workload

import fewbits as fb
from fewbits.arrays.devices import DEVICES
from fewbits.backends.cpu import chain, take, tiers
from fewbits.backends.cpu.convert.shuffle import shuffle_bits
from fewbits.backends.cpu.jit import scheduler
from fewbits.backends.cpu.jit.compiler import Target, host, routine
from fewbits.backends.cpu.matmul.ahead import round_ahead
from fewbits.backends.cpu.matmul.routed import routed
from fewbits.backends.shared.types import I64
from fewbits.torch.fusion.snapshot import differs

WINDOWS, MACOS = "x86_64-pc-windows-msvc", "arm64-apple-darwin"
ON_WINDOWS = {
    name: replace(device, triple=WINDOWS)
    for name, device in DEVICES.items()
    if Target(device.triple).is_x86
}
ON_MACOS = {
    cpu: replace(DEVICES["neon"], triple=MACOS, cpu=cpu, features=frozenset(features))
    for cpu, features in [
        ("apple-m1", {"neon", "dotprod"}),
        ("apple-m2", {"neon", "dotprod", "i8mm", "bf16"}),
    ]
}


def every_kind(device):
    """Routines of every kind for `device`. Those that only models and files need are made here."""

    def work():
        workload()
        x = torch.ones(40, 64, requires_grad=True)
        fb.attention(x, x, x, causal=True).sum().backward()

    baseline = Target(device.triple)
    best = next(tier for tier in tiers.TIERS if not tier.refuses(device)).target(device)
    plain = scheduler.drain, scheduler.launch, scheduler.serve, chain.follow, differs
    return [
        *routines_of(device, work),
        *(make(baseline) for make in plain),
        *(routed(best), round_ahead(best), take.take(best, 64, 16), take.take_columns(best, 16)),
        shuffle_bits(best, 18, tuple(range(16, 144))[::-1]),
    ]


def test_no_kind_of_routine_is_left_out():
    """A new kind belongs in `workload` or in `every_kind`."""
    sources = (path.read_text("utf-8") for path in Path(fb.__file__).parent.rglob("*.py"))
    kinds = {name for text in sources for name in re.findall(r"^@routine\ndef (\w+)", text, re.M)}
    devices = ON_WINDOWS["zen4"], ON_MACOS["apple-m1"]
    assert {each.name for device in devices for each in every_kind(device)} == kinds


def check_for_windows(each):
    code = assembly(each)
    assert f".type\t{each.name},@function" in code, "the engine loads only ELF"
    named = re.findall(r"(?:\$|\.globl\t|\t(?:callq|jmp)\t)([A-Za-z_]\w*)", code)
    assert set(named) - {"__chkstk"} == {each.name}
    frame = max(map(int, re.findall(r"subq\t\$(\d+), %rsp", code)), default=0)
    assert frame <= 4096, "a frame of more than a page must be probed"
    assert not re.search(r"-\d+\(%rsp", code), "there is no red zone"
    for name in set(re.findall(r"%[re]?(si|di|bx)l?\b", code)):
        assert f"pushq\t%r{name}" in code
    for number in set(re.findall(r"%[xyz]mm([6-9]|1[0-5])(?: \{.*)?$", code, re.M)):  # written
        assert re.search(rf"mov(?:aps|apd|dqa)\t%xmm{number}, \S*\(%r[bs]p\)", code)
    return code


def check_for_macos(each):
    code = assembly(each)
    instructions = re.sub(r"^\t\.(section|build_version).*", "", code, flags=re.M)
    assert set(re.findall(r"\b_\w+", instructions)) == {f"_{each.name}"}
    assert not re.search(r"\b[wx]18\b", code), "the system reserves this register"
    for number in set(re.findall(r"\b[vqdshb]([89]|1[0-5])\b", code)):
        assert re.search(rf"\tst[pr]\t(d\d+, )?d{number}, (d\d+, )?\[sp", code)
    return code


@pytest.mark.quick("zen4")
@pytest.mark.parametrize("name", ON_WINDOWS)
def test_code_for_windows_stands_alone_and_keeps_the_convention(name):
    for each in every_kind(ON_WINDOWS[name]):
        check_for_windows(each)


@pytest.mark.quick("apple-m1")
@pytest.mark.parametrize("name", ON_MACOS)
def test_code_for_macos_stands_alone_and_keeps_the_convention(name):
    for each in every_kind(ON_MACOS[name]):
        check_for_macos(each)


@routine
def deep(f, target):
    """Its first store is at the far end of 256 KB of stack. It returns its last argument."""
    first, *_, last = f.parameters(I64, I64, I64, I64, I64)
    room = f.stack(I64[1 << 15]) + first
    room.atomic("xchg", last)
    f.exit(room.atomic_load())


def test_arguments_arrive_where_each_system_puts_them_and_only_windows_probes():
    windows, macos = check_for_windows(deep(Target(WINDOWS))), check_for_macos(deep(Target(MACOS)))
    assert re.search(r"(?s)__chkstk.*48\(%rbp\).*%rcx", windows)  # past 32 bytes of shadow space
    assert re.search(r"(?s)\bx0\b.*\bx4\b", macos)


def test_a_large_frame_runs_on_a_new_stack():
    loaded = deep(Target(host().triple))
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(CFUNCTYPE(*[c_int64] * 6)(loaded.address), 0, 1, 2, 3, 4).result() == 4


@pytest.mark.skipif(sys.platform != "linux", reason="it needs macOS's registers for arguments")
def test_code_for_macos_loads_and_runs_here(tmp_path):
    """Mach-O prefixes symbols and relocates constants in its own way, but calls as Linux does."""
    script = """
        import platform, llvmlite.binding as llvm, numpy as np, fewbits as fb
        triple = platform.machine().replace("aarch64", "arm64") + "-apple-darwin"
        llvm.get_process_triple = lambda: triple
        fb.set_num_threads(2)
        x = np.random.default_rng(0).choice(np.float32([-6, -1, 0.5, 3]), (200, 256))
        with fb.use("cpu"):
            assert np.array_equal(fb.linear(x, fb.pack(fb.quantize(x, "mxfp4"))), x @ x.T)
            assert np.allclose(fb.exp(x), np.exp(x))
    """
    run_python(script, {"FEWBITS_CACHE_DIR": str(tmp_path)})
    assert {file.read_bytes()[32:36] for file in tmp_path.iterdir()} == {b"\xcf\xfa\xed\xfe"}
