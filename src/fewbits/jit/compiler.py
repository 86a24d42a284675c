"""Routines: functions in the vector language, compiled once for a target and kept."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Concatenate, ParamSpec

from fewbits.caching import cached_property
from fewbits.devices import KNOWN_FEATURES, Device
from fewbits.jit import cache as disk
from fewbits.jit.ir import Function

ISA_CAPS = ("avx512", "avx2", "generic")

# LLVM is not reentrant, and a child must not inherit it in the middle of a compilation.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
_addresses: dict[str, int] = {}


@cache
def host() -> Device:
    """This machine. The first call loads LLVM."""
    cap = os.environ.get("FEWBITS_ISA") or None
    if cap not in (None, *ISA_CAPS):
        raise ValueError(f"FEWBITS_ISA is {cap!r}, but must be one of {', '.join(ISA_CAPS)}.")
    with _lock:
        from fewbits.jit import llvm

        triple, cpu, features = llvm.describe_host()
        return Device("cpu", triple, cpu, features & KNOWN_FEATURES, cap, llvm.why_no_jit())


@dataclass(frozen=True)
class Target:
    """What generated code may assume: its triple's baseline, plus `features`."""

    triple: str
    tune: str = "generic"
    features: frozenset[str] = frozenset()
    vector_bits: int = 128

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_neon(self) -> bool:
        return "neon" in self.features

    @property
    def registers(self) -> int:
        return 32 if self.vector_bits == 512 or self.has_neon else 16

    @property
    def mask_bits(self) -> int:
        return 8 if "avx512bw" in self.features else 32 if "avx2" in self.features else 0

    def attributes(self) -> str:
        settings = {
            "target-features": ",".join(f"+{name}" for name in sorted(self.features)),
            "tune-cpu": self.tune,
            # Left alone, LLVM splits 512-bit vectors in two on Intel's cores.
            "prefer-vector-width": self.vector_bits,
            "min-legal-vector-width": self.vector_bits,
        }
        listed = " ".join(f'"{key}"="{value}"' for key, value in settings.items() if value)
        # Without realignment, a spilled vector may straddle two cache lines.
        return f'nounwind "no-builtins" "stackrealign" {listed}'


@dataclass(frozen=True, eq=False)
class Routine:
    """One self-contained function. Others reach it through its address, passed as data."""

    name: str
    target: Target
    write: Callable[[Function], None]

    def text(self) -> str:
        function = Function(self.target.mask_bits)
        self.write(function)
        return function.text(self.name, self.target.attributes())

    def assembly(self) -> str:
        with _lock:
            from fewbits.jit import llvm

            return llvm.assembly(self.text(), self.target.triple)

    @cached_property
    def address(self) -> int:
        """Compile, or fetch from the disk cache, and load."""
        with _lock:
            from fewbits.jit import llvm

            text, triple = self.text(), self.target.triple
            content = f"{llvm.VERSION} {llvm.PIPELINE} {triple}\n{text}"
            symbol = f"{self.name}_{hashlib.sha256(content.encode()).hexdigest()[:32]}"
            if symbol not in _addresses:
                code = disk.read(symbol)
                if code is None:
                    code = llvm.object_code(text.replace(f"@{self.name}(", f"@{symbol}("), triple)
                    disk.write(symbol, code)
                _addresses[symbol] = llvm.load(code, symbol)
            return _addresses[symbol]


_Static = ParamSpec("_Static")


def routine(
    write: Callable[Concatenate[Function, Target, _Static], None],
) -> Callable[Concatenate[Target, _Static], Routine]:
    """Turn `write(f, target, *static)` into `make(target, *static) -> Routine`, memoized."""

    @wraps(write)
    def make(target: Target, /, *args: _Static.args, **kwargs: _Static.kwargs) -> Routine:
        return Routine(write.__name__, target, lambda f: write(f, target, *args, **kwargs))

    return cache(make)  # type: ignore[return-value]
