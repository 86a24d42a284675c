"""Devices as data. A description needs no hardware, so `explain` can ask about any machine."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

AVX2 = frozenset({"avx", "avx2", "fma", "f16c"})
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
NEON = frozenset({"neon"})
AMX = frozenset({"amx-tile", "amx-bf16", "amx-int8"})

# Only AMD implements SSE4a, so it serves as the vendor's mark.
AMD = "sse4a"


# What a GPU does natively. The types that a matrix unit multiplies have a feature each.
FP16 = "fp16"  # arithmetic, and not only storage
FP16_MATRIX, BF16_MATRIX, FP4_MATRIX = "fp16-matrix", "bf16-matrix", "fp4-matrix"
FP8_MATRIX = "fp8-matrix"  # OCP's e4m3fn and e5m2
FNUZ_MATRIX = "fnuz-matrix"  # e4m3fnuz and e5m2fnuz
# What Triton can do with it.
TRITON = "triton"
TRITON_MATRIX = "triton-matrix"  # it uses the matrix unit
ROUNDS_TO_FP8 = "rounds-to-fp8"  # from float32, in one step

# The first NVIDIA compute capability that has each feature.
_NVIDIA_FROM = {
    FP16: 53,
    FP16_MATRIX: 70,
    TRITON: 70,
    BF16_MATRIX: 80,
    TRITON_MATRIX: 80,
    FP8_MATRIX: 89,
    ROUNDS_TO_FP8: 90,
    FP4_MATRIX: 100,
}
_FP8_TOOLKIT = (12, 1)
# The KiB of shared memory that a block may have, from each compute capability on.
_NVIDIA_SHARED = {0: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 88: 99, 90: 227, 120: 99}

# The first AMD gfx number that has each feature, by product line. Instinct is gfx9.
_MATRIX = (FP16_MATRIX, BF16_MATRIX, TRITON_MATRIX, TRITON)
_INSTINCT_FROM = {
    FP16: 0x900,
    **dict.fromkeys(_MATRIX, 0x908),
    FP8_MATRIX: 0x950,
    FP4_MATRIX: 0x950,
}
_RADEON_FROM = {FP16: 0x1000, **dict.fromkeys(_MATRIX, 0x1100), FP8_MATRIX: 0x1200}


@dataclass(frozen=True)
class Gpu:
    name: str  # "sm_90" or "gfx942"
    runtime: Literal["cuda", "hip"]
    features: frozenset[str]
    shared_bytes: int
    warp: int
    product: str = ""

    def lacks(self, feature: str) -> list[str]:
        """The reason that a kernel which needs `feature` cannot run here, if there is one."""
        if feature in self.features:
            return []
        if self.runtime == "hip":
            lines = (_INSTINCT_FROM, _RADEON_FROM)
            since = " or ".join(f"gfx{line[feature]:x}" for line in lines if feature in line)
        else:
            since = f"compute capability {_NVIDIA_FROM[feature] / 10:.1f}"
            if feature == FP8_MATRIX:
                since += " with CUDA {}.{}".format(*_FP8_TOOLKIT)
        what = {TRITON: "support in Triton", TRITON_MATRIX: "matrix unit that Triton uses"}
        noun = what.get(feature, f"{feature.replace('-', ' ')} unit")
        return [f"{self.name} has no {noun} (that needs {since})"]


def _reached(first: dict[str, int], number: int) -> set[str]:
    return {feature for feature, since in first.items() if number >= since}


def nvidia(capability: int, toolkit: tuple[int, int] = _FP8_TOOLKIT, product: str = "") -> Gpu:
    """Describe an NVIDIA GPU. For a compute capability of 8.9, pass 89."""
    features = _reached(_NVIDIA_FROM, capability)
    if toolkit < _FP8_TOOLKIT:
        features -= {FP8_MATRIX, ROUNDS_TO_FP8}
    shared = _NVIDIA_SHARED[max(since for since in _NVIDIA_SHARED if since <= capability)]
    return Gpu(f"sm_{capability}", "cuda", frozenset(features), shared << 10, 32, product)


def amd(architecture: str, product: str = "") -> Gpu:
    """Describe an AMD GPU, given a name such as "gfx90a" or "gfx942:sramecc+:xnack-"."""
    name = architecture.partition(":")[0]
    number = int(name.removeprefix("gfx"), 16)
    instinct = number < 0x1000
    features = _reached(_INSTINCT_FROM if instinct else _RADEON_FROM, number)
    if number in (0x909, 0x90C):  # integrated Vega, numbered among the Instincts
        features = {FP16}
    if 0x940 <= number < 0x950:
        features.add(FNUZ_MATRIX)
    shared = 160 if instinct and number >= 0x950 else 64
    return Gpu(name, "hip", frozenset(features), shared << 10, 64 if instinct else 32, product)


@dataclass(frozen=True)
class Device:
    """A CPU, described in LLVM's names, and the GPU that holds a call's arrays, if any."""

    name: str
    triple: str
    cpu: str  # the microarchitecture to schedule for
    features: frozenset[str]  # those that kernels care about
    cap: str | None = None  # the best instruction set that FEWBITS_ISA allows
    cannot_jit: str | None = None  # why generated code cannot run here
    gpu: Gpu | None = None

    def with_gpu(self, gpu: Gpu) -> Device:
        return replace(self, name=gpu.name, gpu=gpu)


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
DEVICES = {
    device.name: device
    for device in (
        Device("zen4", _X86, "znver4", AVX512 | {"avx512vbmi", "avx512bf16", "avx512vnni", AMD}),
        Device("zen3", _X86, "znver3", AVX2 | {AMD}),
        Device(
            "sapphirerapids",
            _X86,
            "sapphirerapids",
            AVX512 | AMX | {"avx512vbmi", "avx512bf16", "avx512vnni"},
        ),
        Device("avx512", _X86, "skylake-avx512", AVX512),
        Device("alderlake", _X86, "alderlake", AVX2 | {"avxvnni"}),
        Device("avx2", _X86, "haswell", AVX2),
        Device("generic", _X86, "x86-64", frozenset()),
        Device("neon", _ARM, "generic", NEON),
        Device("graviton3", _ARM, "neoverse-v1", NEON | {"bf16", "dotprod", "i8mm"}),
    )
}
KNOWN_FEATURES = frozenset().union(*(device.features for device in DEVICES.values()))


DEVICE_NAMES = f"{', '.join(DEVICES)}, sm_50 to sm_121, or gfx900 to gfx1201"


def resolve_device(operation: str, name: object) -> Device | Gpu:
    if isinstance(name, str):
        if (name := name.lower()) in DEVICES:
            return DEVICES[name]
        if match := re.fullmatch(r"sm_((?:[5-9]|1[0-2])[0-9])[af]?", name):
            return nvidia(int(match[1]))
        if re.fullmatch(r"gfx(9|1[0-2])[0-9][0-9a-f]", name):
            return amd(name)
    raise ValueError(
        f"{operation}: unknown device {name!r}. Use {DEVICE_NAMES}; or None for this machine."
    )
