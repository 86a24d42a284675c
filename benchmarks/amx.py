"""Products and attention on a Xeon with AMX, which the peers use too. Other hosts skip them."""

from functools import partial

from benchmarks import cases, kernels, timing
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.cpu.tiers import AMX_BF16

_SHARED = (
    "32 rows x packed fp8 32768x4096",
    *(f"2048^3 bf16 x packed {scheme}" for scheme in ("fp8", "mxfp4", "nvfp4")),
    "2048^3 bf16",
    "2048^3 fp8 x fp8",
    "attention, causal bf16 16x2048x64",
    "attention, the same and backward",
    *(f"int8 dots, 512 x 4096x4096 in {scheme}" for scheme in ("q8_0", "q4_0", "q4_k")),
)
CASES = {
    "16 rows x unpacked fp8 4096x4096": partial(cases.linear, 16, 4096, 4096, packed=False),
    **{name: kernels.CASES[name] for name in _SHARED},
}


def measure(rounds):
    if AMX_BF16.refuses(host()):
        return
    for name, make in CASES.items():
        case = make()
        case.limits = []  # which are those of the vectors
        yield timing.measure(name, case, rounds)
