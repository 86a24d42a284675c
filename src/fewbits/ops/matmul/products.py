"""`matmul` and `linear`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from fewbits.arrays import buffers, transfers
from fewbits.arrays.buffers import Array, Buffer, Number, Resident, Spec, allocate, as_buffer
from fewbits.arrays.libraries import library_of
from fewbits.arrays.operands import NO_GLOBALS, Grid, Operand, OperandData
from fewbits.arrays.quantized import Order, Quantized
from fewbits.backends.cpu.jit.compiler import host
from fewbits.backends.cpu.matmul import kernels as cpu
from fewbits.backends.gpu.matmul import kernels as gpu
from fewbits.backends.reference import matmul as reference
from fewbits.formats.dtypes import DType, Integer, resolve, working_format
from fewbits.formats.float_mode import as_double
from fewbits.formats.layout import Shape
from fewbits.formats.promotion import matmul_result
from fewbits.ops import gradients, outputs
from fewbits.ops.convert.blocked import Blocked
from fewbits.ops.functions import ufuncs
from fewbits.ops.functions.fuse import activation_graph
from fewbits.ops.matmul import backward
from fewbits.ops.matmul.pack import Packed, as_operand, order_of, without_order
from fewbits.ops.staging import stageable
from fewbits.ops.trials import tried
from fewbits.plan.blocks import Slots
from fewbits.plan.calls import Matmul
from fewbits.plan.dispatch import Operation
from fewbits.plan.graph import Graph

Activation: TypeAlias = str | Callable[[Any], Any]
_ACTIVATIONS = {f.__name__: f for f in (ufuncs.relu, ufuncs.gelu, ufuncs.gelu_tanh, ufuncs.silu)}
_known_graph = cache(activation_graph)


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape)) if len(shape) > 1 else str(shape)


def _with_axis(spec: Spec, axis: int) -> Spec:
    """With a new axis of length 1 before `axis`."""
    shape = (*spec.shape[:axis], 1, *spec.shape[axis:])
    return replace(spec, shape=shape, strides=(*spec.strides[:axis], 0, *spec.strides[axis:]))


def _batched(operand: Operand, batch: Shape) -> Operand:
    """The operand, broadcast to (*batch, rows, K). A vector becomes one row."""

    def batched(grid: Grid) -> Grid:
        spec = grid.spec.broadcast_to((*batch, *(1, *grid.spec.shape)[-2:]))
        return Grid(grid.role, spec, (1,) * len(batch) + (1, *grid.block)[-2:])

    codes = operand.codes.broadcast_to((*batch, *(1, *operand.codes.shape)[-2:]))
    return replace(operand, codes=codes, scales=operand.scales and operand.scales.map(batched))


def _aligned(
    name: str, a: Operand, b: Operand, flip_a: bool, flip_b: bool
) -> tuple[Operand, Operand]:
    """Both operands with K last and the same batch axes."""
    left, right = ("x", "weight") if name == "linear" else ("a", "b")
    sizes = f"{left} is {_text(a.codes.shape)} and {right} is {_text(b.codes.shape)}"
    if not a.codes.shape or not b.codes.shape:
        raise ValueError(f"{name}: {sizes}, but each needs an axis. For a number, use scale=.")
    a = a.transposed() if flip_a and len(a.codes.shape) > 1 else a
    b = b.transposed() if not flip_b and len(b.codes.shape) > 1 else b
    k, other = a.codes.shape[-1], b.codes.shape[-1]
    if k != other:
        if b.codes.shape[-2:-1] != (k,):
            advice = ""
        elif flip_b:
            advice = " If the weight holds one output per column, call matmul(x, weight)."
        else:
            advice = " If b holds one output per row, pass transpose_b=True or call linear()."
        raise ValueError(f"{name}: {sizes}, so the inner sizes differ ({k} and {other}).{advice}")
    try:
        batch = np.broadcast_shapes(a.codes.shape[:-2], b.codes.shape[:-2])
    except ValueError:
        raise ValueError(f"{name}: {sizes}, and their leading axes do not broadcast.") from None
    return _batched(a, batch), _batched(b, batch)


def _broadcast_bias(name: str, bias: Spec, shape: Shape) -> Spec:
    if not bias.can_broadcast_to(shape):
        raise ValueError(
            f"{name}: bias has shape {bias.shape}, which does not broadcast to the result's "
            f"{shape}. It usually has one value per output."
        )
    return bias.broadcast_to(shape)


def _describe(
    name: str,
    a: Operand,
    b: Operand,
    flip_a: bool,
    flip_b: bool,
    bias: Spec | None,
    activation: Graph | None,
    dtype: DType | None,
    out: Spec | None,
    is_unscaled: bool = False,
) -> Matmul:
    device = buffers.common_device(name, a.codes, b.codes, bias, out)
    if all(isinstance(x.codes.dtype, Integer) and not x.scales for x in (a, b)):
        raise TypeError(
            f"{name}: the operands are {a.codes.dtype} and {b.codes.dtype}, but at least one must "
            "be a float. Cast one first."
        )
    plain = [operand.codes.dtype for operand in (a, b) if not operand.scales]
    library = min((a, b), key=lambda x: bool(x.scales or x.panels)).codes.library
    has_rows, has_columns = len(a.codes.shape) > 1, len(b.codes.shape) > 1
    a, b = _aligned(name, a, b, flip_a, flip_b)
    *batch, m, _ = a.codes.shape
    rows, columns = [m] if has_rows else [], [b.codes.shape[-2]] if has_columns else []
    shape = (*batch, *rows, *columns)
    dtype = dtype or (out.dtype if out else matmul_result(*plain))
    result = outputs.result_spec(name, dtype, shape, library, device, out)

    def as_matrices(spec: Spec) -> Spec:
        spec = spec if has_rows else _with_axis(spec, len(batch))
        return spec if has_columns else _with_axis(spec, len(batch) + 1)

    bias = bias and as_matrices(_broadcast_bias(name, bias, shape))
    work = working_format(*plain)
    return Matmul(a, b, bias, activation, work, as_matrices(result), result, is_unscaled)


MATMUL = Operation(
    "matmul", _describe, [*tried(*gpu.KERNELS), *cpu.KERNELS, reference.KERNEL], host
)
LINEAR = Operation("linear", _describe, MATMUL.kernels, host)


def _function_of(name: str, activation: Activation) -> Callable[[Any], Any]:
    function = _ACTIVATIONS.get(activation.lower()) if isinstance(activation, str) else activation
    if not callable(function):
        error = ValueError if isinstance(activation, str) else TypeError
        known = ", ".join(_ACTIVATIONS)
        raise error(
            f"{name}: unknown activation {activation!r}. Use one of {known}, a function, or None."
        )
    return function


def _activation(name: str, activation: Activation, plain: Iterable[DType]) -> Graph:
    """A function of the caller's is traced on every call, so that it may read changing numbers."""
    function = _function_of(name, activation)
    trace = _known_graph if isinstance(function, ufuncs.Ufunc) else activation_graph
    return trace(name, function, working_format(*plain))


def _number(name: str, scale: Array, like: Spec) -> Number:
    if scale is None:
        raise TypeError(f"{name}: scale is None, but must be one number. For none, leave it out.")
    buffer = as_buffer(name, scale)
    if buffer.spec.size != 1:
        raise ValueError(
            f"{name}: scale has shape {buffer.spec.shape}, but must be one number. "
            "For a scale per row or block, pass a Quantized."
        )
    if buffer.spec.device != "cpu":
        return buffers.resident(name, "scale", buffer, like)
    return as_double(buffer.numpy())


def _detached(x: OperandData, out: Buffer) -> OperandData:
    codes, *grids = (outputs.detached(buffer, out) for buffer in (x.codes, *x.grids))
    factor, divisor = (_detached_number(number, out) for number in x.globals)
    return OperandData(x.operand, codes, tuple(grids), (factor, divisor))


def _detached_number(number: Number, out: Buffer) -> Number:
    if not isinstance(number, Resident):
        return number
    return Resident(*outputs.detached(as_buffer("matmul", number.owner), out)[1:])


def _require_differentiable(name: str, operands: Sequence[Array]) -> None:
    """Check the operands while gradients are still enabled, to refuse a scale that needs one."""
    for x in operands:
        if isinstance(x, Blocked):
            as_buffer(name, x.storage)
        elif isinstance(x, Quantized | Packed):
            as_operand(name, x)
        elif not gradients.can_keep(x):
            raise TypeError(
                f"{name}: a gradient is wanted, so a plain operand must be a torch tensor. "
                "Convert it with to_torch."
            )


def _reordered(x: Array, order: Order, axis: int = -1) -> Array:
    """`x`, gathered along an axis. One of another length is left for the product to judge."""
    if isinstance(x, Quantized | Packed | Blocked):
        raise TypeError(
            f"matmul: got a {type(x).__name__}, but a weight whose columns are stored in another "
            "order needs plain arrays beside it."
        )
    x = np.asarray(x) if isinstance(x, list | tuple) else x
    if np.ndim(x) == 0 or x.shape[axis := max(axis, -x.ndim)] != len(order):
        return x
    return x[..., order] if axis == -1 else x[..., order, :]


def _product(
    operation: Operation[Matmul],
    left: Array,
    right: Array,
    flip_a: bool,
    flip_b: bool,
    scale: float,
    bias: Array | None,
    activation: Activation | None,
    out_dtype: object,
    out: Array | None,
) -> Array:
    name = operation.name
    if (order := order_of(right)) is not None:
        right, is_summed = without_order(right), flip_b or len(right.shape) == 1
        left = _reordered(left, order, -1 - flip_a) if is_summed else left
        bias = bias if is_summed else _reordered(bias, order)
        options = scale, bias, activation, out_dtype, out
        result = _product(operation, left, right, flip_a, flip_b, *options)
        if is_summed or out is None:
            return result if is_summed else result[..., np.argsort(order)]
        result[...] = result[..., np.argsort(order)]
        return result
    if out is None and gradients.wanted(left, right, bias):
        _require_differentiable(name, (left, right))
        # The backward pass uses the scale as it is now, even if the caller changes it.
        if buffers.device_of(scale) == "cpu":
            kept: Any = _number(name, scale, as_buffer(name, 0.0).spec)
        else:
            kept = transfers.own_copy(scale)
        flips = flip_a, flip_b
        dtypes = (resolve(name, x.dtype) for x in (left, right) if hasattr(x, "dtype"))
        graph = None if activation is None else _activation(name, activation, dtypes)
        product, on_tape = (
            backward.DifferentiableProduct(matmul, flips, kept, graph),
            gradients.can_keep(None),
        )

        def forward(a: Array, b: Array, bias: Array | None) -> Array:
            result = _product(operation, a, b, *flips, scale, bias, activation, out_dtype, None)
            if not (on_tape or (library_of(result) == "torch" and result.is_floating_point())):
                raise TypeError(
                    f"{name}: a gradient is wanted, so the result must be a torch tensor of floats."
                )
            return result

        return product(forward, left, right, bias)
    a, b = as_operand(name, left), as_operand(name, right)
    plain = (x.operand.codes.dtype for x in (a, b) if not x.operand.scales)
    graph = None if activation is None else _activation(name, activation, plain)
    alpha = scale if type(scale) is float else _number(name, scale, a.codes.spec)
    if a.codes.spec.on_gpu and isinstance(bias, int | float | np.generic):
        home = a.codes.spec
        bias = transfers.place(buffers.as_numpy(name, bias), home.library, home.device)
    addend = None if bias is None else as_buffer(name, bias)
    given = None if out is None else outputs.out_buffer(name, out)
    dtype = None if out_dtype is None else resolve(name, out_dtype)
    bias_spec, out_spec = addend and addend.spec, given and given.spec
    is_unscaled = alpha == 1.0 and a.globals == NO_GLOBALS == b.globals
    call, plan = operation.plan(
        a.operand, b.operand, flip_a, flip_b, bias_spec, graph, dtype, out_spec, is_unscaled
    )
    result = given or allocate(call.result)
    if given:
        a, b = _detached(a, given), _detached(b, given)
        addend = addend and outputs.detached(addend, given)
        alpha = _detached_number(alpha, given)
    slots: Slots = {**a.slots("a"), **b.slots("b"), "bias": addend, "out": result, "scale": alpha}
    if plan.run(slots):
        outputs.warn_lost_nan(name, call.result.dtype)
    return outputs.delivered(out) if given else buffers.publish(result)


@stageable
def matmul(
    a: Array,
    b: Array,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    scale: float = 1.0,
    bias: Array | None = None,
    activation: Activation | None = None,
    out_dtype: object = None,
    out: Array | None = None,
) -> Array:
    """`activation(scale * (a @ b) + bias)`, narrowed once, on the store.

    Sums are float32, or float64 if an operand needs it. Narrow operands are decoded a block at a
    time, never whole. The result does not depend on the number of threads. Plain torch operands
    and the bias get gradients, beside a frozen `Quantized` or `Packed` too.

    Args:
        a, b: arrays of any float format, `Quantized`, `Packed` or `Blocked`, of shapes (..., M, K)
            and (..., K, N). One may be an integer array. Leading axes broadcast, and vectors behave
            as in NumPy.
        transpose_a, transpose_b: swap an operand's last two axes first.
        scale: one number. A float32 array on the GPU is read there.
        bias: an array that broadcasts to the result, usually of shape (N,).
        activation: "relu", "gelu" (with erf), "gelu_tanh", "silu", or an elementwise function of
            one argument such as `fuse` takes.
        out_dtype: by default that of `out`, else the promoted type of the plain operands of
            16 bits or more, else bfloat16. Formats of 8 bits or fewer saturate finite overflow.
        out: an array to write to. It may overlap the inputs.

    >>> sixteens = fb.full(4, 16, "e4m3fn")
    >>> matmul(sixteens, sixteens).tolist()
    1024.0
    """
    flips = bool(transpose_a), bool(transpose_b)
    return _product(MATMUL, a, b, *flips, scale, bias, activation, out_dtype, out)


@stageable
def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    scale: float = 1.0,
    activation: Activation | None = None,
    out_dtype: object = None,
    out: Array | None = None,
) -> Array:
    """`matmul(x, weight, transpose_b=True, ...)`, for `x` (..., K) and a `weight` (N, K).

    It is fastest with a weight from `pack`.

    >>> linear(np.array([1.0, 2.0]), fb.ones((3, 2), "e2m1"), np.arange(3.0)).tolist()
    [3.0, 4.0, 5.0]
    """
    return _product(LINEAR, x, weight, False, True, scale, bias, activation, out_dtype, out)
