"""Running a program on its arrays' device and their library's current stream, without waiting."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Mapping
from functools import cache

from fewbits.arrays.buffers import Number, Resident, Spec
from fewbits.arrays.devices import TRITON, Device, Gpu
from fewbits.backends.gpu.compiler import TritonSource, compiled
from fewbits.backends.gpu.driver import Start, driver
from fewbits.backends.gpu.language import Program, Tile
from fewbits.backends.shared.types import F32, F64
from fewbits.backends.shared.values import select
from fewbits.plan.dispatch import Call, Kernel, Runner

# Every argument gets eight bytes. Triton's kernels end with pointers to scratch, which ours lack.
_SLOTS = {"i32": "i4x", "i64": "q", "u64": "Q", "fp64": "d"}
_NULL_POINTERS = 4


@cache
def load(source: TritonSource, index: int) -> Start:
    kernel = compiled(source)
    facts, gpu = kernel.metadata, source.gpu
    assert not getattr(facts, "global_scratch_size", 0)
    threads = facts.num_warps * gpu.warp
    return driver(gpu.runtime, index).load(kernel.kernel, facts.name, threads, facts.shared)


class GpuLaunch:
    """A program, compiled and loaded. It picks its own arguments out of a mapping."""

    def __init__(self, f: Program, home: Spec) -> None:
        self._site, self._count = home.site, f.count
        self._start = load(TritonSource.of(f), self._site.index)
        self._names, self._sizes = tuple(f.arguments), tuple(f.sizes.values())
        self._layout = struct.Struct("<" + "".join(_SLOTS.get(p.type, "Q") for p in f.parameters))
        slots = len(f.parameters) + _NULL_POINTERS
        self._values, self._lock = (ctypes.c_uint64 * slots)(), threading.Lock()
        first = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * slots)(*range(first, first + 8 * slots, 8))

    def __call__(self, arguments: Mapping[str, float]) -> None:
        values, stream = map(arguments.__getitem__, self._names), self._site.stream()
        with self._lock:  # until the driver has copied the values
            self._layout.pack_into(self._values, 0, *values, *self._sizes)
            self._start(self._count, stream, self._pointers)


def number(f: Program, name: str, wide: bool = False) -> Tile:
    """An argument that `numbers` gives, by value or by its address."""
    pointer, value = f.pointer(f"{name}_at", F32, aligned=False), f.argument(name, F64)
    given, type = pointer.is_null(), F64 if wide else F32
    return select(given, value.to(type), pointer.load([], ~given).to(type))


def numbers(**named: Number) -> dict[str, float]:
    arguments: dict[str, float] = {}
    for name, x in named.items():
        arguments[name], arguments[f"{name}_at"] = (
            (0, x.address) if isinstance(x, Resident) else (x, 0)
        )
    return arguments


def kernel(
    name: str,
    prepare: Callable[[Call, Gpu], Runner],
    summarize: Callable[[Call, Gpu], str],
    refuses: Callable[[Call, Gpu], list[str]] = lambda *_: [],
) -> Kernel[Call]:
    """`refuses` adds to the reasons that hold for every Triton kernel."""

    def reasons(call: Call, device: Device) -> list[str]:
        if device.gpu is None:
            return [f"the arrays are on {call.home.device}: move them to a GPU first"]
        return device.gpu.lacks(TRITON) or refuses(call, device.gpu)

    def gpu_of(device: Device) -> Gpu:
        assert device.gpu
        return device.gpu

    return Kernel(
        f"gpu.{name}",
        reasons,
        lambda call, device: prepare(call, gpu_of(device)),
        lambda call, device: summarize(call, gpu_of(device)),
    )
