"""Products by the vendor's library, through torch, where one call of it computes the same thing.

Whatever needs a second pass over the result is left to our own kernels, which need none.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise

from fewbits.arrays import torch_kernels
from fewbits.arrays.buffers import ALIGNMENT, Spec
from fewbits.arrays.devices import BF16_MATRIX, FP8_MATRIX, FP16_MATRIX, Gpu
from fewbits.arrays.operands import Operand, grid_slot
from fewbits.arrays.torch_kernels import tensor
from fewbits.backends.gpu import launch
from fewbits.backends.gpu.matmul.product import with_strides
from fewbits.formats.dtypes import BFLOAT16, E4M3FN, FLOAT16, FLOAT32
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Matmul
from fewbits.plan.launches import Commands, InPython

# With fewer values in b, starting the kernel is most of the time, and ours start without torch.
_FEWEST_VALUES = 1 << 16


def _matrix(spec: Spec) -> Spec | None:
    """The array with its leading axes joined to its rows, if BLAS can read that without a copy."""
    *lengths, columns = spec.shape
    axes = [(n, step) for n, step in zip(lengths, spec.strides[:-1], strict=True) if n > 1]
    if any(outer != n * step for (_, outer), (n, step) in pairwise(axes)):
        return None
    rows, size = math.prod(lengths), spec.dtype.itemsize
    along = spec.strides[-1] if columns > 1 else size
    down = axes[-1][1] if axes else columns * along
    if (along == size and down >= columns * size) or (down == size and along >= rows * size):
        return replace(spec, shape=(rows, columns), strides=(down, along))
    return None


def _shared(spec: Spec) -> Spec | None:
    """The one matrix that a whole batch has."""
    if any(n > 1 and step for n, step in zip(spec.shape[:-2], spec.strides, strict=False)):
        return None
    return _matrix(replace(spec, shape=spec.shape[-2:], strides=spec.strides[-2:]))


def _matrices(call: Matmul) -> dict[str, Spec | None]:
    a, b = (with_strides(side).codes for side in (call.a, call.b))
    return {"a": _matrix(a), "b": _shared(b), "out": _matrix(call.out)}


def _is_dense(spec: Spec | None) -> bool:
    size = spec.dtype.itemsize if spec else 0
    return spec is not None and spec.strides == (spec.shape[1] * size, size)


def _objections(call: Matmul, gpu: Gpu) -> list[str]:
    reasons = launch.lacks_torch(call.home, gpu)
    if call.activation or not call.is_unscaled:
        reasons.append("a scale or an activation would be applied after rounding")
    if not call.work or math.prod(call.b.codes.shape[-2:]) < _FEWEST_VALUES:
        return [*reasons, f"it is for a b of {_FEWEST_VALUES} values or more"]
    found = _matrices(call)
    if not (found["a"] and found["b"] and _is_dense(found["out"])):
        reasons.append("it needs one matrix each for a and b, and a contiguous result")
    return reasons


def _half_refuses(call: Matmul, gpu: Gpu) -> list[str]:
    dtype, bias = call.a.codes.dtype, call.bias
    is_plain = not (call.a.scales or call.b.scales) and dtype == call.b.codes.dtype
    if not is_plain or dtype not in (FLOAT16, BFLOAT16):
        return ["it takes float16 by float16, or bfloat16 by bfloat16"]
    reasons = gpu.lacks(BF16_MATRIX if dtype == BFLOAT16 else FP16_MATRIX) + _objections(call, gpu)
    if call.out.dtype not in (dtype, FLOAT32):
        reasons.append(f"its result is {dtype} or float32")
    is_a_row = bias and not any(bias.strides[:-1]) and bias.strides[-1] == dtype.itemsize
    if bias and not (is_a_row and bias.aligned and bias.dtype == call.out.dtype == dtype):
        reasons.append(f"with a bias, that and the result are {dtype}, and it is one aligned row")
    return reasons


def _half_prepare(call: Matmul, gpu: Gpu) -> Commands:
    specs = {name: spec for name, spec in _matrices(call).items() if spec}
    row = call.bias and replace(call.bias, shape=call.bias.shape[-1:], strides=(2,))

    def multiply(slots: Slots) -> None:
        a, b, out = (tensor(slots[name], spec) for name, spec in specs.items())
        torch_kernels.product(call.home.site, a, b, row and tensor(slots["bias"], row), out)

    return [InPython("the vendor's GEMM", multiply)]


def _scales(side: Operand, is_shared: bool) -> Spec | None:
    """A side's float32 scales as a 1 x 1 matrix, or as a column with one for each row."""
    if not (side.scales and side.scales.is_plain and side.scales.format == FLOAT32):
        return None
    grid, (tall, wide) = side.scales.grid, side.scales.block[-2:]
    if wide < side.codes.shape[-1] or not grid.aligned:
        return None
    if grid.span == (0, FLOAT32.itemsize):
        return replace(grid, shape=(1, 1), strides=(FLOAT32.itemsize,) * 2)
    column = (_shared if is_shared else _matrix)(grid)
    return column if tall == 1 and _is_dense(column) else None


def _fp8_refuses(call: Matmul, gpu: Gpu) -> list[str]:
    if not call.a.codes.dtype == call.b.codes.dtype == E4M3FN:
        return ["it takes e4m3fn by e4m3fn"]
    if reasons := _objections(call, gpu) or gpu.lacks(FP8_MATRIX):
        return reasons
    a, b = _scales(call.a, False), _scales(call.b, True)
    if not (a and b) or (a.size == 1) != (b.size == 1):
        return ["both sides must have one float32 scale, or both one for each row"]
    if call.out.dtype not in ((BFLOAT16, FLOAT16, FLOAT32) if a.size == 1 else (BFLOAT16,)):
        reasons.append(f"with these scales, its result cannot be {call.out.dtype}")
    if call.bias:
        reasons.append("it is not known to add a bias before rounding")
    found = _matrices(call).values()
    if not all(x and _is_dense(x) and x.aligned and x.shape[1] % ALIGNMENT == 0 for x in found):
        reasons.append("it needs contiguous, aligned rows, and K and N in multiples of 16")
    return reasons


def _fp8_prepare(call: Matmul, gpu: Gpu) -> Commands:
    sides = {"a": _scales(call.a, False), "b": _scales(call.b, True)}
    grids = {grid_slot("scale", name): spec for name, spec in sides.items()}
    specs = {name: spec for name, spec in (_matrices(call) | grids).items() if spec}

    def multiply(slots: Slots) -> None:
        a, b, out, *scales = (tensor(slots[name], spec) for name, spec in specs.items())
        torch_kernels.fp8_product(call.home.site, a, b, scales, out)

    return [InPython("the vendor's fp8 GEMM", multiply)]


KERNELS = [
    launch.kernel("vendor", _half_prepare, lambda *_: "torch.mm, with float32 sums", _half_refuses),
    launch.kernel(
        "vendor_fp8", _fp8_prepare, lambda *_: "torch._scaled_mm, with promoted sums", _fp8_refuses
    ),
]
