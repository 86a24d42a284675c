"""Changes of layout: a cast for each strided box, and a gather for what is not strided."""

from __future__ import annotations

from fewbits.arrays.devices import Gpu
from fewbits.backends.gpu import cast, launch
from fewbits.backends.gpu.isa import GpuIsa
from fewbits.backends.gpu.language import Program
from fewbits.backends.gpu.launch import GpuLaunch
from fewbits.backends.gpu.memory import extent_of, linear_index, strided, tiled
from fewbits.backends.shared.layout import stored_at
from fewbits.backends.shared.scaling import Conversion, convert
from fewbits.backends.shared.types import I64, code_type
from fewbits.plan import boxes
from fewbits.plan.blocks import Address
from fewbits.plan.calls import Relayout
from fewbits.plan.launches import Commands, bound
from fewbits.plan.walk import walk_of


def _prepare(call: Relayout, gpu: Gpu) -> Commands:
    commands: Commands = []
    for box in boxes.strided_boxes(call):
        source, out = Address("source", box.source), Address("out", box.out)
        commands += bound(cast.prepare(box.cast, gpu), source=source, out=out)
    return commands


def _gathering(call: Relayout, box: boxes.Box, gpu: Gpu) -> Commands:
    walk, dtype = walk_of(box.cast), box.cast.source.dtype
    f = Program("gather", gpu, extent_of(call.source.spec, call.out.spec))
    window = tiled(f, walk.shape, cast.tile_for(walk, 1024))
    indices, mask = window.indices()
    position = linear_index(indices, walk.strides[0])
    axes = [
        [(f.unhinted(n), f.unhinted(stride // dtype.itemsize)) for n, stride in axis]
        for axis in boxes.radices(call.source)
    ]
    offsets = stored_at(position + f.argument("first", I64).to(f.index), axes)
    codes = f.pointer("source", code_type(dtype), aligned=False).load([offsets], mask)
    result = convert(GpuIsa(gpu), Conversion.of(box.cast), codes, None, None)
    strided(f, "out", box.cast.out, walk.strides[1]).store(window, result)
    return bound([GpuLaunch.of(f, call.home)], first=box.source, out=Address("out", box.out))


def _prepare_gather(call: Relayout, gpu: Gpu) -> Commands:
    return [each for box in boxes.gathered_boxes(call) for each in _gathering(call, box, gpu)]


def _refuses(call: Relayout, _: Gpu) -> list[str]:
    return boxes.objections(call)


KERNELS = [
    launch.kernel("boxes", _prepare, lambda *_: "a cast for each strided box", _refuses),
    launch.kernel("gather", _prepare_gather, lambda *_: "each element is found by its index"),
]
