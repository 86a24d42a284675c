"""Running a program on its arrays' device and their library's current stream, without waiting."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from fewbits.arrays.buffers import Spec
from fewbits.arrays.devices import TRITON, Device, Gpu
from fewbits.backends.gpu.compiler import TritonSource, compiled
from fewbits.backends.gpu.driver import StartKernel, driver
from fewbits.backends.gpu.language import Program, Tile
from fewbits.backends.shared.types import F32, F64
from fewbits.backends.shared.values import select
from fewbits.plan.blocks import Address, AddressOrScalar, Hole, Scalar, Slots, packer
from fewbits.plan.dispatch import Call, Kernel
from fewbits.plan.launches import Commands, Launch, Start

# Every argument gets eight bytes. Triton's kernels end with pointers to scratch, mostly null.
_CODES = {"i32": "i4x", "i64": "q", "u64": "Q", "fp64": "d"}
_NULL_POINTERS = 4


@cache
def load(source: TritonSource, index: int) -> StartKernel:
    kernel = compiled(source)
    facts, gpu = kernel.metadata, source.gpu
    assert getattr(facts, "global_scratch_size", 0) <= source.scratch
    threads = facts.num_warps * gpu.warp
    return driver(gpu.runtime, index).load(kernel.kernel, facts.name, threads, facts.shared)


@dataclass(frozen=True)
class GpuLaunch(Launch):
    """A task is a block of threads. The arguments are the program's parameters, in order."""

    source: TritonSource
    home: Spec

    @staticmethod
    def of(f: Program, home: Spec) -> GpuLaunch:
        """Each argument of the program comes from the slot of its name."""
        words: list[Hole | bytes] = []
        for name, parameter in f.arguments.items():
            if f"{name}_at" in f.arguments:  # see `float_argument`
                words.append(AddressOrScalar(name))
            elif parameter.type in _CODES:
                words.append(Scalar(name, _CODES[parameter.type]))
            elif not name.endswith("_at"):
                words.append(Address(name))
        words += (struct.pack(f"={_CODES[p.type]}", size) for p, size in f.sizes.items())
        words += [Address("scratch")] if f.descriptors else []
        return GpuLaunch(f.name, f.count, tuple(words), TritonSource.of(f), home)

    def load(self) -> Start:
        site, pack = self.home.site, packer(self.arguments)
        start, words = load(self.source, site.index), len(self.source.parameters) + _NULL_POINTERS
        values, lock = ctypes.create_string_buffer(8 * words), threading.Lock()
        first = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * words)(*range(first, first + 8 * words, 8))

        def run(slots: Slots) -> None:
            packed, stream = pack(slots), site.stream()
            with lock:  # until the driver has copied the values
                values.raw = packed
                start(self.tasks, stream, pointers)

        return run


def float_argument(f: Program, name: str, wide: bool = False) -> Tile:
    """An argument that is given either by value or, if it is on the GPU, by its address."""
    pointer, value = f.pointer(f"{name}_at", F32, aligned=False), f.argument(name, F64)
    given, type = pointer.is_null(), F64 if wide else F32
    return select(given, value.to(type), pointer.load([], ~given).to(type))


def lacks_torch(home: Spec, gpu: Gpu) -> list[str]:
    """Why the vendor's kernels cannot be reached. Arrays on the host count as torch's."""
    if gpu.runtime != "cuda":
        return ["only NVIDIA's libraries are used"]
    return ["it is called through torch, and these are CuPy's"] if home.library == "cupy" else []


def kernel(
    name: str,
    prepare: Callable[[Call, Gpu], Commands],
    summarize: Callable[[Call, Gpu], str],
    refuses: Callable[[Call, Gpu], list[str]] = lambda *_: [],
) -> Kernel[Call]:
    """Declare a GPU kernel. `refuses` adds to the reasons that hold for every Triton kernel."""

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
