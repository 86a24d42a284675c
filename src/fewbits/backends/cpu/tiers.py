"""Instruction-set tiers, and the kernels that an operation has on each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fewbits.arrays import devices
from fewbits.arrays.devices import Device
from fewbits.backends.cpu.jit.compiler import ISA_CAPS, Target
from fewbits.plan.dispatch import Call, Kernel
from fewbits.plan.launches import Commands


class Tier(NamedTuple):
    name: str
    isa: str  # the FEWBITS_ISA level that admits it
    vector_bits: int
    needs: frozenset[str]
    uses: frozenset[str] = frozenset()  # where present

    def target(self, device: Device) -> Target:
        features = self.needs | (self.uses & device.features)
        return Target(device.triple, device.cpu, features, self.vector_bits)

    def is_foreign(self, device: Device) -> bool:
        if self.needs >= devices.AMX:  # which only servers have
            return not device.features >= devices.AMX
        return bool(self.needs) and (self.needs >= devices.NEON) != Target(device.triple).is_arm

    def refuses(self, device: Device) -> list[str]:
        reasons = []
        if device.cannot_jit:
            reasons.append(device.cannot_jit)
        if missing := self.needs - device.features:
            reasons.append(f"the CPU lacks {', '.join(sorted(missing))}")
        if device.cap and ISA_CAPS.index(self.isa) < ISA_CAPS.index(device.cap):
            reasons.append(f"FEWBITS_ISA={device.cap} rules it out")
        return reasons


_VBMI, _AMD = frozenset({"avx512vbmi"}), frozenset({devices.AMD})
AVX512_BF16 = Tier("avx512_bf16", "avx512", 512, devices.AVX512 | {"avx512bf16"}, _VBMI | _AMD)
NEON_BF16 = Tier("neon_bf16", "avx2", 128, devices.NEON | {"bf16"})
AVX512_VNNI = Tier("avx512_vnni", "avx512", 512, devices.AVX512 | {"avx512vnni"}, _VBMI | _AMD)
AVX_VNNI = Tier("avx_vnni", "avx512", 256, devices.AVX2 | {"avxvnni"}, _AMD)
AMX_BF16 = Tier("amx_bf16", "amx", 512, AVX512_BF16.needs | devices.AMX, _VBMI)
AMX_INT8 = Tier("amx_int8", "amx", 512, devices.AVX512 | devices.AMX, _VBMI)
NEON_I8MM = Tier("neon_i8mm", "avx2", 128, devices.NEON | {"dotprod", "i8mm"})
NEON_DOT = Tier("neon_dot", "avx2", 128, devices.NEON | {"dotprod"})
TIERS = (
    Tier("avx512", "avx512", 512, devices.AVX512, _VBMI | _AMD),
    Tier("avx2", "avx2", 256, devices.AVX2, _AMD),
    Tier("neon", "avx2", 128, devices.NEON),
    Tier("generic", "generic", 128, frozenset()),
)
# Finding an element takes divisions, which vectors would not speed up.
GATHER = TIERS[-1]._replace(name="gather")


def kernels(
    prepare: Callable[[Call, Target], Commands],
    summarize: Callable[[Call, Target], str] | None = None,
    refuses: Callable[[Call, Device], list[str]] | None = None,
    tiers: Sequence[Tier] = TIERS,
) -> list[Kernel[Call]]:
    """One kernel per tier, best first. `refuses` adds to each tier's own reasons."""

    def on(tier: Tier) -> Kernel[Call]:
        def reasons(call: Call, device: Device) -> list[str]:
            return tier.refuses(device) + (refuses(call, device) if refuses else [])

        def summary(call: Call, device: Device) -> str:
            plain = f"{tier.vector_bits}-bit vectors"
            return summarize(call, tier.target(device)) if summarize else plain

        return Kernel(
            f"cpu.{tier.name}",
            reasons,
            lambda call, device: prepare(call, tier.target(device)),
            summary,
            lambda _, device: tier.is_foreign(device),
        )

    return [on(tier) for tier in tiers]
