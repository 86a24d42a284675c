"""The matmul kernels: what each refuses, and the plan that it hands to the driver."""

from __future__ import annotations

from dataclasses import replace

from fewbits import devices
from fewbits.arrays import Buffer, Shape, Spec, as_buffer
from fewbits.calls import Factor, Matmul
from fewbits.cpu import scales, tiers
from fewbits.cpu.matmul import driver, micro, staging
from fewbits.cpu.matmul.epilogue import epilogue
from fewbits.cpu.matmul.orientation import orient
from fewbits.cpu.matmul.reader import Reader, staged_panels
from fewbits.cpu.matmul.strategy import (
    InnerLoop,
    Strategy,
    choose,
    folds,
    inner_loops,
    is_native,
    runs_along_k,
)
from fewbits.cpu.memory import strides_of
from fewbits.cpu.reorder import PanelSource, reorder
from fewbits.cpu.tiling import Tiling
from fewbits.devices import Device
from fewbits.dispatch import Runner
from fewbits.formats import BFLOAT16, FLOAT64, UINT8, holds
from fewbits.jit.compiler import Routine, Target
from fewbits.jit.pool import Launch
from fewbits.layouts import K_STEP, Panels, round_up
from fewbits.schemes import WHOLE

_NO_GRID = scales.grid_of((0, 0), (WHOLE, WHOLE))
_FLOAT32_ONE = 0x3F800000
_ZERO = as_buffer("matmul", 0)


class _Scratch:
    """Hands out offsets. Every region has slack for vectors that run past its end."""

    size = 0

    def take(self, size: int) -> int:
        offset = self.size
        self.size += round_up(size, 64) + 512
        return offset


def _routines(target: Target, loop: InnerLoop) -> tuple[Routine | None, Routine]:
    """The routine that widens the weight, if any, and the one that multiplies."""
    kind, reader, *shape = loop
    if kind != "wide":
        return None, (micro.dots if kind == "dots" else micro.tile)(target, reader, *shape)
    arithmetic = reader.arithmetic
    widened = Reader(arithmetic.operands, arithmetic, arithmetic.group)
    widen = None if reader == widened else staging.widen_panels(target, reader)
    return widen, micro.tile(target, widened, *shape)


def _reorder(target: Target, factor: Factor, left: bool) -> Routine:
    dtype = factor.codes.dtype
    packed = factor.panels and PanelSource(factor.panels, lanes_along_k=left != factor.flipped)
    if left:
        return reorder(target, dtype.itemsize, Panels(driver.RAW_ROW_WIDTH, 1), 1, packed)
    return reorder(target, dtype.itemsize, staged_panels(target, dtype), K_STEP, packed)


def _compile_for_every_size(call: Matmul, target: Target) -> None:
    """So that a new shape compiles nothing."""
    routines = [] if is_native(call.b, target) else [_reorder(target, call.b, left=False)]
    for loop in inner_loops(call, target):
        routines += filter(None, _routines(target, loop))
        if loop.reader.deficit:
            routines.append(staging.lift_rows(target))
    for routine in routines:
        assert routine.address


def _code_strides(factor: Factor, reordered: bool) -> Shape:
    codes = factor.codes
    if factor.panels is None:
        return codes.strides
    per_output = round_up(codes.shape[-2 if factor.flipped else -1], K_STEP) * codes.dtype.itemsize
    return per_output, per_output if reordered else factor.panels.width * codes.dtype.itemsize


def _side(
    call: Matmul,
    target: Target,
    strategy: Strategy,
    scratch: _Scratch,
    *,
    left: bool,
    convert: Routine | None,
    rows: int,
    pitch: int,
    scales_pitch: int,
) -> bytes:
    factor = call.a if left else call.b
    reorders = not runs_along_k(factor) if left else strategy.reorders
    size, folded = factor.codes.dtype.itemsize, folds(factor, call.accumulator)
    grid = factor.scales and scales.grid_of(factor.scales.grid.strides, factor.scales.block)
    return driver.Side.pack(
        strides=strides_of(_code_strides(factor, reorders)),
        itemsize=size,
        group=strategy.loop.reader.group,
        reorder=_reorder(target, factor, left).address if reorders else 0,
        convert=convert.address if convert else 0,
        fold=staging.fold_scales(target, call.accumulator).address if folded else 0,
        scaled=bool(grid) and not folded,
        grid=grid or _NO_GRID,
        raw=scratch.take(rows * strategy.depth * size if reorders else 0),
        converted=scratch.take(rows * pitch if convert else 0),
        scales=scratch.take(-(-strategy.depth // strategy.segment) * scales_pitch),
    )


def _launch(call: Matmul, target: Target) -> Launch:
    _compile_for_every_size(call, target)
    strategy, scratch = choose(call, target), _Scratch()
    reader, (rows, columns) = strategy.loop.reader, strategy.task
    operand_size = reader.arithmetic.operands.itemsize
    widen, multiply = _routines(target, strategy.loop)
    stage = staging.stage_rows(target, call.a.codes.dtype, reader.arithmetic)
    # An extra cache line per row keeps rows out of each other's sets.
    a_pitch, b_pitch = strategy.depth * operand_size + 64, strategy.depth * operand_size
    totals_pitch = round_up(columns * call.accumulator.itemsize, 64) + 64
    a_scales, b_scales = (4 * (count + scales.OVERRUN) for count in (strategy.slab, columns))
    common = (call, target, strategy, scratch)
    bias_dtype, nowhere = call.bias.dtype if call.bias else None, (0,) * len(call.out.shape)
    plan = driver.Plan.pack(
        a=_side(
            *common,
            left=True,
            convert=stage,
            rows=strategy.slab,
            pitch=a_pitch,
            scales_pitch=a_scales,
        ),
        b=_side(
            *common, left=False, convert=widen, rows=columns, pitch=b_pitch, scales_pitch=b_scales
        ),
        bias=strides_of(call.bias.strides if call.bias else nowhere),
        out=strides_of(call.out.strides),
        pitches=micro.Pitches.pack(
            segment=strategy.segment,
            source_size=strategy.depth * call.a.codes.dtype.itemsize * runs_along_k(call.a),
            source=call.a.codes.strides[-2],
            a=a_pitch,
            totals=totals_pitch,
            a_scales=a_scales,
            b_scales=b_scales,
        ),
        k=call.a.codes.shape[-1],
        depth=strategy.depth,
        slab=strategy.slab,
        tile_rows=strategy.loop.rows,
        operand_size=operand_size,
        deficit=reader.deficit,
        segment_scales=staging.segment_scales(target).address,
        lift=staging.lift_rows(target).address if reader.deficit else 0,
        multiply=multiply.address,
        epilogue=epilogue(
            target, call.accumulator, bias_dtype, call.activation, call.out.dtype
        ).address,
        one=_FLOAT32_ONE,
        ones=_NO_GRID,
        totals=scratch.take(rows * totals_pitch),
        spread=scratch.take(4 * max(columns, strategy.depth)),
    )
    a_grid, b_grid = (factor.scales and factor.scales.grid for factor in (call.a, call.b))
    operands = (call.a.codes, a_grid, call.b.codes, b_grid, call.bias, call.out)
    tiling = Tiling(call.out.shape, strategy.task, [s.strides if s else nowhere for s in operands])
    task = driver.matmul(target)
    return Launch(task, plan + tiling.pack(), tiling.tasks, strategy.threads, scratch.size)


def _empty_sum(call: Matmul) -> Matmul:
    """With K = 0, multiply one zero byte by itself instead."""
    a, b = (Spec(UINT8, (), ()).broadcast_to((*f.codes.shape[:-1], 1)) for f in (call.a, call.b))
    return replace(call, a=Factor(a), b=Factor(b))


def prepare(call: Matmul, target: Target) -> Runner:
    if not call.out.size:
        return lambda *_: False
    (call, swap), empty = orient(call), call.work == 0
    launch = _launch(_empty_sum(call) if empty else call, target)
    pack = driver.Arguments.layout.pack

    def run(
        a: Buffer,
        a_grid: Buffer | None,
        b: Buffer,
        b_grid: Buffer | None,
        bias: Buffer | None,
        out: Buffer,
        scale: float,
    ) -> bool:
        if swap:
            a, a_grid, b, b_grid = b, b_grid, a, a_grid
        if empty:
            a = b = _ZERO
        return bool(
            launch(
                pack(
                    a.address,
                    a_grid.address if a_grid else 0,
                    b.address,
                    b_grid.address if b_grid else 0,
                    bias.address if bias else 0,
                    out.address,
                    scale,
                )
            )
        )

    return run


def _summarize(call: Matmul, target: Target) -> str:
    if not call.work:
        return "there is nothing to multiply"
    return str(choose(orient(call)[0], target))


def _refuses(call: Matmul, device: Device) -> list[str]:
    if call.accumulator == FLOAT64 and call.activation not in (None, "relu"):
        return [f"its {call.activation} is accurate only to float32"]
    return []


def _dot_refuses(call: Matmul, device: Device) -> list[str]:
    reasons = []
    if "avx512bf16" in device.features and devices.AMD not in device.features:
        reasons.append("on Intel cores the bfloat16 dot product is no faster than FMA")
    for name, factor in (("a", call.a), ("b", call.b)):
        if not holds(BFLOAT16, factor.codes.dtype):
            reasons.append(f"{name} is {factor.codes.dtype}, which bfloat16 does not hold")
        elif folds(factor, call.accumulator):
            reasons.append(f"{name}'s scales change too often along K to apply them to sums")
    return reasons


KERNELS = [
    *tiers.kernels(prepare, _summarize, _dot_refuses, [tiers.AVX512_BF16]),
    *tiers.kernels(prepare, _summarize, _refuses),
]
