"""The real compiler and launcher, into a stub that is built against the vendor's header."""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import simulated
import torch
import triton

import fewbits as fb
from fewbits.backends.gpu import driver, launch


@pytest.fixture
def stub(target, tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    amd, path = target.startswith("gfx"), tmp_path / "driver.so"
    headers = Path(triton.__file__).parent / "backends" / ("amd" if amd else "nvidia") / "include"
    options = ["-shared", "-fPIC", f"-I{headers}", *["-D__HIP_PLATFORM_AMD__"] * amd]
    subprocess.run(
        ["cc", *options, Path(__file__).with_name("stub_driver.c"), "-o", path], check=True
    )
    monkeypatch.setattr(driver, "_library_path", lambda _: str(path))
    yield ctypes.CDLL(str(path))
    driver.driver.cache_clear()
    launch.load.cache_clear()


@pytest.mark.every_triton
@pytest.mark.parametrize(("target", "threads"), [("sm_90", 128), ("gfx942", 256)])
def test_a_launch(stub, target, threads):
    def read(name, kind=ctypes.c_int):
        return kind.in_dll(stub, name)

    recorded = read("launch", ctypes.c_uint64 * 16)
    with simulated.machine_with(target, target, run=None) as machine:
        machine.streams["torch", 1] = 0xABC00000123
        like = torch.empty((64, 256), dtype=torch.half, device="cuda:1")
        out = fb.full(3 * 4096 + 1, 2.5, "fp16", like=like)
        assert recorded[:9] == [1, 4, 1, 1, threads, 1, 1, 0, 0xABC00000123]
        assert recorded[9:11] == [*struct.unpack("Q", struct.pack("d", 2.5)), out.data_ptr()]
        assert read("image", ctypes.c_char * 4).raw == b"\x7fELF"
        assert (read("entry", ctypes.c_char * 64).value, read("current").value) == (b"fill", 7)

        fb.linear(like, like)
        assert recorded[7] == read("shared_allowed").value > 48 << 10 or target == "gfx942"

        read("failure").value = 2
        with pytest.raises(RuntimeError, match="LaunchKernel failed on GPU 1: out of luck"):
            fb.linear(like, like)
        assert read("current").value == 7
