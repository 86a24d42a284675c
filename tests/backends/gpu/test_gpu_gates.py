"""What each generation has, and which kernel follows from that."""

import numpy as np
import pytest
import support

import fewbits as fb
from fewbits.arrays import devices
from fewbits.arrays.quantized import blank
from fewbits.formats.schemes import SCHEMES

WITH_OFFSETS = ("q4_1", "q5_1", "q2_k", "q4_k", "q5_k")
UNITS = {
    "": "sm_50 sm_52",
    "fp16": "sm_53 sm_60 sm_61 sm_62 gfx900 gfx906 gfx90c gfx1010 gfx1030",
    "fp16 fp16-matrix": "sm_70 sm_72 sm_75",
    "fp16 fp16-matrix bf16-matrix": "sm_80 sm_86 sm_87 gfx908 gfx90a gfx1100 gfx1151",
    "fp16 fp16-matrix bf16-matrix fnuz-matrix": "gfx940 gfx942",
    "fp16 fp16-matrix bf16-matrix fp8-matrix": "sm_89 sm_90 sm_90a gfx1200 gfx1201",
    "fp16 fp16-matrix bf16-matrix fp8-matrix fp4-matrix": "sm_100 sm_110 sm_120 sm_121 gfx950",
}


@pytest.mark.parametrize("units", UNITS)
def test_the_hardware_table(units):
    for name in UNITS[units].split():
        features = devices.resolve_device("test", name).features
        assert {f for f in features if f[:2] in ("fp", "bf", "fn")} == set(units.split()), name


def test_fp8_needs_cuda_12_1():
    assert "with CUDA 12.1" in devices.nvidia(89, (12, 0)).lacks(devices.FP8_MATRIX)[0]
    assert not devices.nvidia(130, (14, 0)).lacks(devices.FP8_MATRIX)


@pytest.mark.parametrize("name", ["sm_35", "sm_7", "sm_750", "gfx803", "gfx9", "cuda", 75])
def test_unknown_devices(name):
    with pytest.raises(ValueError, match=r"unknown device.*sm_50 to sm_121"):
        fb.explain(fb.cast, 1.0, "bf16", device=name)


def operand(kind, rows):
    return blank((rows, 512), SCHEMES[kind]) if kind in SCHEMES else np.zeros((rows, 512), kind)


@pytest.mark.parametrize(
    ("rows", "x", "weight", "kernels"),
    [
        (1, "bfloat16", "nvfp4", "rows rows rows rows rows rows"),
        (8, "float16", "fp8", "rows half half half half half"),
        (8, "float32", "fp8", "rows rows rows rows rows rows"),
        *(
            (99, x, w, "panels half half half half half")
            for x in ("float16", "bfloat16")
            for w in SCHEMES
            if w not in ("nf4", *WITH_OFFSETS)
        ),
        *((99, "float16", w, "panels fma fma fma fma fma") for w in WITH_OFFSETS),
        (99, "bfloat16", "nf4", "fma fma fma fma fma fma"),
        (1, "bfloat16", "q4_k", "rows rows rows rows rows rows"),
        (99, "fp8", "fp8-block", "panels half fp8 fp8 half fp8"),
        (99, "float8_e5m2", "fp8", "panels half fp8 fp8 half half"),
        (99, "float8_e4m3fnuz", "float8_e5m2fnuz", "panels half half half half fp8"),
        (99, "mxfp8", "mxfp8", "panels half half mx half half"),
        (99, "float16", "bfloat16", "panels fma fma fma fma fma"),
        (99, "float32", "fp8", "fma fma fma fma fma fma"),
        (1, "float64", "fp8", "fma fma fma fma fma fma"),
    ],
)
def test_the_choice(rows, x, weight, kernels):
    names, arguments = (
        "sm_75 sm_80 sm_89 sm_120 gfx90a gfx942",
        (operand(x, rows), operand(weight, 256)),
    )
    for name, kernel in zip(names.split(), kernels.split(), strict=True):
        e = fb.explain(fb.linear, *arguments, device=name)
        assert (e.device, e.kernel) == (name, f"gpu.{kernel}")
        assert all(e.refused.values())
    old = fb.explain(fb.linear, *arguments, device="sm_61")
    assert (old.kernel[:4], "host memory" in old.detail) == ("cpu.", True)


def test_a_weight_packed_here_can_be_asked_about():
    for kind in ("float16", "mxfp6", "nvfp4"):
        e = fb.explain(fb.linear, operand("float16", 1), fb.pack(operand(kind, 70)), device="sm_75")
        assert e.kernel == "gpu.rows"


def test_the_table_in_the_docs_is_current():
    assert support.table() in support.DOCUMENT.read_text(), (
        "run: python tests/support/gpu/support.py"
    )
