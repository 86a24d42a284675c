"""Devices as data. A description needs no hardware, so `explain` can ask about any machine."""

from __future__ import annotations

from dataclasses import dataclass

AVX2 = frozenset({"avx", "avx2", "fma", "f16c"})
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}

# Only AMD implements SSE4a, so it serves as the vendor's mark.
AMD = "sse4a"


@dataclass(frozen=True)
class Device:
    """A processor, under LLVM's names."""

    name: str
    triple: str
    cpu: str  # the microarchitecture to schedule for
    features: frozenset[str]  # those that kernels care about
    cap: str | None = None  # the best instruction set that FEWBITS_ISA allows
    cannot_jit: str | None = None  # why generated code cannot run here


_X86 = "x86_64-unknown-linux-gnu"
DEVICES = {
    device.name: device
    for device in (
        Device("zen4", _X86, "znver4", AVX512 | {"avx512vbmi", "avx512bf16", AMD}),
        Device("zen3", _X86, "znver3", AVX2 | {AMD}),
        Device("avx512", _X86, "skylake-avx512", AVX512),
        Device("avx2", _X86, "haswell", AVX2),
        Device("generic", _X86, "x86-64", frozenset()),
        Device("neon", "aarch64-unknown-linux-gnu", "generic", frozenset({"neon"})),
    )
}
KNOWN_FEATURES = frozenset().union(*(device.features for device in DEVICES.values()))


def resolve_device(operation: str, name: object) -> Device:
    if not isinstance(name, str) or name not in DEVICES:
        raise ValueError(
            f"{operation}: unknown device {name!r}. Use one of {', '.join(DEVICES)}, "
            "or None for this machine."
        )
    return DEVICES[name]
