"""The matmul kernels, best first, and what each refuses."""

from __future__ import annotations

from collections.abc import Callable

from fewbits.arrays import devices
from fewbits.arrays.devices import BF16_MATRIX, FNUZ_MATRIX, FP8_MATRIX, TRITON_MATRIX, Gpu
from fewbits.backends.gpu import launch
from fewbits.backends.gpu.isa import E4M3FNUZ, FNUZ, OCP
from fewbits.backends.gpu.language import WIDE_FROM
from fewbits.backends.gpu.matmul import block_scaled, panels, rows, tiles, vendor
from fewbits.backends.gpu.matmul.product import GpuOperand, Product
from fewbits.formats.dtypes import BFLOAT16, E4M3FN, FLOAT16, FLOAT64, Format
from fewbits.plan.calls import Matmul
from fewbits.plan.dispatch import Kernel
from fewbits.plan.launches import Commands

_ROWS_BESIDE_MATRIX_UNIT = 4  # with more, the matrix unit wins, although its tile is mostly padding
# Each program first writes its tensor descriptors, which only a long loop repays. Untimed.
_DESCRIBED_ROWS, _DESCRIBED_K = 128, 512
_EMPTY = "there is nothing to multiply"


def _kernel(
    name: str,
    prepare: Callable[[Product, Gpu], Commands],
    summarize: Callable[[Product, Gpu], str],
    refuses: Callable[[Product, Gpu], list[str]],
) -> Kernel[Matmul]:
    return launch.kernel(
        name,
        lambda call, gpu: prepare(Product.of(call), gpu) if call.out.size else [],
        lambda call, gpu: summarize(Product.of(call), gpu) if call.work else _EMPTY,
        lambda call, gpu: refuses(Product.of(call), gpu) + call.objections(),
    )


def _tiled(
    name: str,
    formats: Callable[[Product, Gpu], tuple[Format, Format]],
    refuses: Callable[[Product, Gpu], list[str]],
) -> Kernel[Matmul]:
    def tiling(product: Product, gpu: Gpu) -> tiles.ProductTiling:
        return tiles.choose(product, formats(product, gpu), gpu)

    return _kernel(
        name,
        lambda p, gpu: tiles.prepare(tiling(p, gpu), gpu),
        lambda p, gpu: str(tiling(p, gpu)),
        refuses,
    )


def _problems(product: Product, problem: Callable[[GpuOperand], str | None]) -> list[str]:
    sides = sorted(product.sides, key=lambda side: side.name)
    return [found for side in sides if (found := problem(side))]


def _fp8_format(side: GpuOperand, gpu: Gpu) -> Format | None:
    dtype = side.operand.codes.dtype
    if FNUZ_MATRIX in gpu.features and dtype == E4M3FN:
        return E4M3FNUZ
    native = FNUZ if FNUZ_MATRIX in gpu.features else OCP
    return next((fmt for fmt in native if fmt == dtype), None)


def _fp8_formats(product: Product, gpu: Gpu) -> tuple[Format, Format]:
    left, right = (_fp8_format(side, gpu) for side in product.sides)
    assert left
    assert right
    return left, right


def _fp8_refuses(product: Product, gpu: Gpu) -> list[str]:
    def problem(side: GpuOperand) -> str | None:
        if not _fp8_format(side, gpu):
            return f"{side.name} is {side.operand.codes.dtype}, which the fp8 unit does not take"
        if side.block and side.block % tiles.LONG_BLOCK:
            return f"{side.name}'s scales change every {side.block} along K, too often to pay"
        return None

    lacks = [] if FNUZ_MATRIX in gpu.features else gpu.lacks(FP8_MATRIX)
    return lacks or _problems(product, problem)


def _half_problems(product: Product, fmt: Format) -> list[str]:
    return _problems(product, lambda side: tiles.problem(side, fmt))


def _half_formats(product: Product, gpu: Gpu) -> tuple[Format, Format]:
    def cost(fmt: Format) -> tuple[int, ...]:
        steps = sum(bool(s.block) and not tiles.folds_exactly(s, fmt) for s in product.sides)
        conversions = sum(side.operand.codes.dtype != fmt for side in product.sides)
        # float16 decodes quicker, but AMD's older units flush its subnormals.
        is_second_choice = (fmt == FLOAT16) == (gpu.runtime == "hip")
        return len(_half_problems(product, fmt)), steps, conversions, is_second_choice

    best = min((FLOAT16, BFLOAT16), key=cost)
    return best, best


def _half_refuses(product: Product, gpu: Gpu) -> list[str]:
    fp16, bf16 = (_half_problems(product, fmt) for fmt in (FLOAT16, BFLOAT16))
    lacks = gpu.lacks(TRITON_MATRIX) or gpu.lacks(BF16_MATRIX)
    return lacks or (fp16 + bf16 if fp16 and bf16 else [])


def _described(product: Product, gpu: Gpu) -> tiles.ProductTiling:
    formats = _half_formats if _fp8_refuses(product, gpu) else _fp8_formats
    return tiles.choose(product, formats(product, gpu), gpu)._replace(by_descriptors=True)


def _descriptors_refuses(product: Product, gpu: Gpu) -> list[str]:
    if reasons := gpu.lacks(devices.DESCRIPTORS):
        return reasons
    if min(product.call.out.shape[-2:]) < _DESCRIBED_ROWS or product.k < _DESCRIBED_K:
        return [f"it is for M and N from {_DESCRIBED_ROWS} on, and K from {_DESCRIBED_K} on"]
    if product.extent >= WIDE_FROM:
        return ["its indices have 32 bits"]
    bias = product.call.bias
    if bias and any(bias.strides[-2:]) and bias.dtype.itemsize not in bias.strides[-2:]:
        return ["with a strided bias, it would spill registers"]
    if _fp8_refuses(product, gpu) and (reasons := _half_refuses(product, gpu)):
        return reasons
    tiling = _described(product, gpu)
    problems = map(tiles.descriptor_problem, tiling.product.sides, tiling.formats, tiling.folds)
    return sorted(filter(None, problems))


def _panels_refuses(product: Product, gpu: Gpu) -> list[str]:
    if TRITON_MATRIX in gpu.features:
        return ["Triton uses this matrix unit by itself"]
    reasons = gpu.lacks(devices.FP16_MATRIX) + _problems(product, panels.problem)
    if len(product.call.out.shape) > 2:
        reasons.append("it takes one pair of matrices, and this is a batch of them")
    return reasons if product.call.work else [*reasons, _EMPTY]


def _rows_refuses(product: Product, gpu: Gpu) -> list[str]:
    most = rows.MOST_ROWS if _half_refuses(product, gpu) else _ROWS_BESIDE_MATRIX_UNIT
    reasons = ["it sums in float32"] if product.call.accumulator == FLOAT64 else []
    if (x := product.sides[1]).operand.sub_byte and x.operand.flipped:
        reasons.append(f"{x.name}'s rows share their bytes")
    if (count := product.call.out.shape[-1]) > most:
        reasons.append(f"it is for up to {most} rows, and there are {count}")
    return reasons if product.call.work else [*reasons, _EMPTY]


def _panels_summary(product: Product, gpu: Gpu) -> str:
    heights = " and ".join(str(panels.Panel.of(side).height) for side in product.sides)
    return f"the vendor's float16 GEMM, on decoded panels of {heights} rows"


KERNELS = [
    _kernel("rows", rows.prepare, lambda p, gpu: str(rows.choose(p, gpu)), _rows_refuses),
    *vendor.KERNELS,
    _kernel("mx", block_scaled.prepare, block_scaled.summarize, block_scaled.refuses),
    _kernel(
        "descriptors",
        lambda p, gpu: tiles.prepare(_described(p, gpu), gpu),
        lambda p, gpu: str(_described(p, gpu)),
        _descriptors_refuses,
    ),
    _tiled("fp8", _fp8_formats, _fp8_refuses),
    _tiled("half", _half_formats, _half_refuses),
    _kernel("panels", panels.prepare, _panels_summary, _panels_refuses),
    _tiled("fma", lambda product, _: (product.call.accumulator,) * 2, lambda *_: []),
]
