"""Routines: functions in the vector language, compiled for a target, and loaded while in use."""

from __future__ import annotations

import gc
import hashlib
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, wraps
from typing import Concatenate, ParamSpec

from fewbits.arrays.devices import KNOWN_FEATURES, Device
from fewbits.backends.cpu.jit import cache as disk
from fewbits.backends.cpu.jit.ir import Function
from fewbits.backends.cpu.jit.permission import permitted
from fewbits.caching import cached_property

ISA_CAPS = ("amx", "avx512", "avx2", "generic")

# LLVM is not reentrant, and a child must not inherit it in the middle of a compilation.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )

_RECENT = 256  # variants of each routine that stay loaded although no plan needs them
# Each takes two or three memory maps. Linux allows a process 65530, and LLVM aborts at the limit.
_MOST_LOADED = 16384


@cache
def host() -> Device:
    """This machine. The first call loads LLVM."""
    cap = os.environ.get("FEWBITS_ISA", "").lower() or None
    if cap not in (None, *ISA_CAPS):
        raise ValueError(f"FEWBITS_ISA is {cap!r}, but must be one of {', '.join(ISA_CAPS)}.")
    with _lock:
        from fewbits.backends.cpu.jit import llvm

        triple, cpu, features = llvm.describe_host()
        usable = permitted(features & KNOWN_FEATURES, is_wanted=cap in (None, "amx"))
        return Device("cpu", triple, cpu, usable, cap, llvm.why_no_jit())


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
class Code:
    """A routine's machine code. Its address is valid only while this object is referred to."""

    address: int


_loaded: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()
# The last reference may go in any thread, at any moment, so unloading waits for the next load.
_unloads: list[Callable[[], None]] = []


def _load(object_code: bytes, symbol: str) -> Code:
    """Map the code, after unmapping any that nothing refers to. The caller holds the lock."""
    from fewbits.backends.cpu.jit import llvm

    if len(_loaded) >= _MOST_LOADED:
        gc.collect()
    while _unloads:
        _unloads.pop()()
    if len(_loaded) >= _MOST_LOADED:
        raise MemoryError(
            f"fewbits: {len(_loaded)} kernels are in use, and the system has no room to map more. "
            "Drop the fused functions that are no longer needed."
        )
    mapping = llvm.Mapping(object_code, symbol)
    code = _loaded[symbol] = Code(mapping.address)
    weakref.finalize(code, _unloads.append, mapping.close).atexit = False
    return code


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
            from fewbits.backends.cpu.jit import llvm

            return llvm.assembly(self.text(), self.target.triple)

    @cached_property
    def code(self) -> Code:
        """Compile, or fetch from the disk cache, and load."""
        with _lock:
            from fewbits.backends.cpu.jit import llvm

            text, triple = self.text(), self.target.triple
            content = f"{llvm.VERSION} {llvm.PIPELINE} {triple}\n{text}"
            symbol = f"{self.name}_{hashlib.sha256(content.encode()).hexdigest()[:32]}"
            if loaded := _loaded.get(symbol):
                return loaded
            code = disk.read(symbol)
            if code is None:
                code = llvm.object_code(text.replace(f"@{self.name}(", f"@{symbol}("), triple)
                disk.write(symbol, code)
            return _load(code, symbol)

    @property
    def address(self) -> int:
        """Where the code is. It stays there while this routine is referred to, as by a launch."""
        return self.code.address


_Static = ParamSpec("_Static")


def routine(
    write: Callable[Concatenate[Function, Target, _Static], None],
) -> Callable[Concatenate[Target, _Static], Routine]:
    """Turn `write(f, target, *static)` into `make(target, *static) -> Routine`, memoized."""

    @wraps(write)
    def make(target: Target, /, *args: _Static.args, **kwargs: _Static.kwargs) -> Routine:
        return Routine(write.__name__, target, lambda f: write(f, target, *args, **kwargs))

    return lru_cache(_RECENT)(make)  # type: ignore[return-value]
