"""Filling a contiguous array with one number, which is an argument and is cast in the kernel."""

from __future__ import annotations

from collections.abc import Callable

from fewbits.arrays.buffers import Buffer, Spec, contiguous
from fewbits.arrays.devices import Gpu
from fewbits.backends.gpu import launch
from fewbits.backends.gpu.isa import Tiles
from fewbits.backends.gpu.language import Program
from fewbits.backends.gpu.launch import GpuLaunch
from fewbits.backends.gpu.memory import extent_of, strided, tiled
from fewbits.backends.shared.scaling import Conversion, convert
from fewbits.backends.shared.types import U64, code_type
from fewbits.plan.calls import Cast, Fill
from fewbits.plan.dispatch import Runner


def filler(out: Spec, gpu: Gpu, cast: Cast | None = None) -> Callable[[Buffer, int], None]:
    """A function of the array and a code: of its own dtype, or else of the source of `cast`."""
    if not out.size:
        return lambda *_: None
    f, flat = Program("fill", gpu, extent_of(out)), contiguous(out.dtype, (1, out.size))
    window = tiled(f, flat.shape, (1, 4096))
    code = f.argument("code", U64).to(code_type(cast.source.dtype if cast else out.dtype))
    if cast:
        code = convert(Tiles(gpu), Conversion.of(cast), code.broadcast((1, 1)), None, None)
    strided(f, "out", flat).store(window, code.broadcast(window.shape))
    start = GpuLaunch(f, out)
    return lambda buffer, bits: start({"out": buffer.address, "code": bits})


def prepare(call: Fill, gpu: Gpu) -> Runner:
    fill, bits = filler(call.out, gpu, call.value), f"u{call.value.source.dtype.itemsize}"

    def run(number: Buffer, out: Buffer) -> bool:
        fill(out, number.numpy().view(bits).item())
        return False

    return run


KERNEL = launch.kernel("fill", prepare, lambda *_: "the number is an argument")
