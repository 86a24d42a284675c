"""Filling a contiguous array with one number, which is an argument and is cast in the kernel."""

from __future__ import annotations

from fewbits.arrays.buffers import Spec, contiguous
from fewbits.arrays.devices import Gpu
from fewbits.backends.gpu import launch
from fewbits.backends.gpu.isa import GpuIsa
from fewbits.backends.gpu.language import Program
from fewbits.backends.gpu.launch import GpuLaunch
from fewbits.backends.gpu.memory import extent_of, strided, tiled
from fewbits.backends.shared.scaling import Conversion, convert
from fewbits.backends.shared.types import U64, code_type
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Cast, Fill
from fewbits.plan.launches import Commands, InPython, bound


def fill(out: Spec, gpu: Gpu, cast: Cast | None = None) -> Commands:
    """Fill the slot "out" from the slot "code": a code of its dtype, or of the source of `cast`."""
    if not out.size:
        return []
    f, flat = Program("fill", gpu, extent_of(out)), contiguous(out.dtype, (1, out.size))
    window = tiled(f, flat.shape, (1, 4096))
    code = f.argument("code", U64).to(code_type(cast.source.dtype if cast else out.dtype))
    if cast:
        code = convert(GpuIsa(gpu), Conversion.of(cast), code.broadcast((1, 1)), None, None)
    strided(f, "out", flat).store(window, code.broadcast(window.shape))
    return [GpuLaunch.of(f, out)]


def prepare(call: Fill, gpu: Gpu) -> Commands:
    def read_code(slots: Slots) -> None:
        slots["code"] = slots["source"].numpy().view(f"u{call.value.source.dtype.itemsize}").item()

    repeat = bound(fill(call.out, gpu, call.value), out="result")
    return [InPython("read the number", read_code), *repeat]


KERNEL = launch.kernel("fill", prepare, lambda *_: "the number is an argument")
