"""Which of torch's functions become our kernels.

A rule takes the graph, the type of the result, and then torch's own arguments with a `Value` for
each tensor. A result of None leaves the call to torch, as do arguments that the rule lacks.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from fewbits.formats.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, DType
from fewbits.ops.chains import attention, products, rows
from fewbits.ops.chains.attention import Rows
from fewbits.ops.chains.flow import Flow, Value
from fewbits.ops.convert.cast import cast
from fewbits.ops.functions import reductions
from fewbits.ops.functions import ufuncs as u
from fewbits.ops.matmul.pack import Packed
from fewbits.torch import products as ours
from fewbits.torch.fusion import views
from fewbits.torch.products import Matrix
from fewbits.torch.weight import PackedWeight, matrices_of

FLOATS = (FLOAT32, BFLOAT16, FLOAT16)
_Lower: TypeAlias = Callable[..., Value | list[Value] | None]


class Rule(NamedTuple):
    lower: _Lower
    signature: inspect.Signature
    is_view: bool = False  # it takes no result type, and serves any type and size
    is_heavy: bool = False  # it is not run while it is recorded, and finds its result's type itself
    is_attention: bool = False  # it takes keys and values that grow, and narrow ones as `Rows`


def _map(
    function: Callable[..., Any],
    flow: Flow,
    dtype: DType,
    *operands: Any,
    options: tuple[Hashable, ...] = (),
    axes: tuple[int, ...] = (),
) -> Value | None:
    """An elementwise function of floats. `operands` may be numbers too, or None."""

    def as_float(x: Any) -> Any:
        if not isinstance(x, Value):
            return None if x is None else float(x)
        return x if x.dtype in FLOATS else flow.map(cast, [x, FLOAT32], FLOAT32, x.shape)

    if dtype not in FLOATS or not all(isinstance(x, Value | int | float | None) for x in operands):
        return None
    shape = flow.assume.broadcast(*(x.shape for x in operands if isinstance(x, Value)))
    assert shape is not None
    return flow.map(function, [*map(as_float, operands), *options], dtype, shape, axes)


def _unary(function: Callable[..., Any]) -> _Lower:
    return lambda flow, dtype, x, inplace=False: _map(function, flow, dtype, x)


def _binary(function: Callable[..., Any]) -> _Lower:
    return lambda flow, dtype, x, other: _map(function, flow, dtype, x, other)


def _reflected(function: Callable[..., Any]) -> _Lower:
    return lambda flow, dtype, x, other: _map(function, flow, dtype, other, x)


def _converted(flow: Flow, dtype: DType, x: Value, /, *_: Any, **__: Any) -> Value | None:
    return x if dtype == x.dtype else _map(cast, flow, dtype, x, options=(dtype,))


def _cube(x: Any) -> Any:
    return x**3


_POWERS: dict[float, Callable[..., Any]] = {2: u.square, 3: _cube, 0.5: u.sqrt, -0.5: u.rsqrt}


def _power(flow: Flow, dtype: DType, x: Any, exponent: Any) -> Value | None:
    return _map(_POWERS[exponent], flow, dtype, x) if exponent in _POWERS else None


def _gelu(flow: Flow, dtype: DType, x: Value, approximate: str = "none") -> Value | None:
    return _map(u.gelu if approximate == "none" else u.gelu_tanh, flow, dtype, x)


def _clamp(flow: Flow, dtype: DType, x: Value, min: Any = None, max: Any = None) -> Value | None:
    return _map(u.clip, flow, dtype, x, min, max)


def _where(flow: Flow, dtype: DType, condition: Value, yes: Any, no: Any) -> Value | None:
    return _map(u.where, flow, dtype, condition, yes, no) if condition.dtype == BOOL else None


def _masked_fill(flow: Flow, dtype: DType, x: Value, mask: Value, value: Any) -> Value | None:
    return _where(flow, dtype, mask, value, x)


def _axes(x: Value, dim: Any) -> tuple[int, ...]:
    """Counted from the end. None and an empty list stand for all."""
    axes = range(-len(x.shape), 0)
    given = [dim] if isinstance(dim, int) else dim or axes
    return tuple(sorted(axes[i] for i in given)) if axes else ()


def _reduced(x: Any, function: Callable[..., Any], axes: tuple[int, ...]) -> Any:
    return function(x, axes, keepdims=True)


def _reduction(function: Callable[..., Any]) -> _Lower:
    def lower(
        flow: Flow,
        result: DType,
        x: Value,
        dim: Any = None,
        keepdim: bool = False,
        dtype: Any = None,
    ) -> Value | None:
        if not (x.dtype in FLOATS and result in FLOATS and (axes := _axes(x, dim))):
            return None
        every = range(-len(x.shape), 0)
        shape = [1 if i in axes else x.shape[i] for i in every]
        total = flow.map(_reduced, [x, function, axes], result, shape, axes)
        return (
            total
            if keepdim
            else total.seen(total.view.permuted([i for i in every if i not in axes]))
        )

    return lower


def _softmax(function: Callable[..., Any]) -> _Lower:
    def lower(
        flow: Flow, result: DType, x: Value, dim: Any, dtype: Any = None, _stacklevel: int = 0
    ) -> Value | None:
        axes = _axes(x, dim) if isinstance(dim, int) else ()
        return _map(function, flow, result, x, options=(axes,), axes=axes) if axes else None

    return lower


def _normalized(x: Any, weight: Any, bias: Any, eps: float, centred: bool, axes: Any) -> Any:
    if centred:
        return reductions.layer_norm(x, weight, bias, eps=eps, axis=axes)
    return reductions.rms_norm(x, weight, eps=eps, axis=axes)


def _norm(centred: bool) -> _Lower:
    def lower(
        flow: Flow,
        dtype: DType,
        x: Value,
        shape: Sequence[Any],
        *,
        weight: Value | None,
        bias: Value | None = None,
        eps: float | None,
    ) -> Value | None:
        axes = tuple(range(-len(shape), 0))
        if eps is None or not all(flow.assume.equal(x.shape[i], shape[i]) for i in axes):
            return None
        options = centred, axes
        return _map(_normalized, flow, dtype, x, weight, bias, eps, options=options, axes=axes)

    return lower


def _cat(flow: Flow, dtype: DType, tensors: Sequence[Value], dim: int = 0) -> Value | None:
    first, *others = [x for x in tensors if 0 not in x.shape] or [tensors[0]]
    if dtype not in FLOATS or not all(x.dtype in FLOATS for x in (first, *others)):
        return None
    for x in (x for x in tensors if x.shape != (0,)):
        for axis in set(range(len(first.shape))) - {dim % len(first.shape)}:
            flow.assume.equal(first.shape[axis], x.shape[axis])
    return None if 0 in first.shape else flow.join([first, *others], dim, dtype)


def _stack(flow: Flow, dtype: DType, tensors: Sequence[Value], dim: int = 0) -> Value | None:
    return _cat(flow, dtype, [views.unsqueeze(flow, x, dim) for x in tensors], dim)


def _dropout(_: Flow, __: DType, x: Value, **___: Any) -> Value:
    """The recorder has refused one that would drop anything."""
    return x


def _project(flow: Flow, x: Value, matrix: Matrix, bias: Value | None = None) -> Value | None:
    pieces = [piece for piece in matrix if isinstance(piece, Packed)]
    heights = [piece.shape[0] for piece in pieces]
    if x.dtype not in FLOATS or len(pieces) < len(matrix):
        return None
    if bias and len(pieces) > 1 and bias.shape != (sum(heights),):
        return None
    biases = views.split(flow, bias, heights) if bias and pieces[1:] else [bias] * len(pieces)
    parts = [products.linear(flow, x, *pair) for pair in zip(pieces, biases, strict=True)]
    return None if None in parts else flow.join(list(filter(None, parts)), -1, x.dtype)


def _linear(flow: Flow, x: Value, weight: Any, bias: Value | None = None) -> Value | None:
    if isinstance(weight, PackedWeight):
        matrices = matrices_of(weight) if weight.ndim == 2 else None
        return _project(flow, x, matrices[0], bias) if matrices else None
    is_alike = all(each.dtype == x.dtype in FLOATS for each in (weight, bias) if each)
    return products.linear(flow, x, weight, bias) if is_alike and len(weight.shape) == 2 else None


def _matmul(flow: Flow, x: Any, other: Any) -> Value | None:
    if not (isinstance(x, Value) and isinstance(other, Value) and len(other.shape) > 1):
        return None
    is_alike = x.dtype == other.dtype in FLOATS
    return products.linear(flow, x, views.transpose(flow, other), None) if is_alike else None


def _bmm(flow: Flow, x: Any, other: Any) -> Value | None:
    fits = len(x.shape) == len(other.shape) == 3 and flow.assume.equal(x.shape[0], other.shape[0])
    return _matmul(flow, x, other) if fits else None


def _addmm(flow: Flow, bias: Value, x: Value, other: Any) -> Value | None:
    fits = isinstance(other, Value) and len(x.shape) == len(other.shape) == 2
    return _linear(flow, x, views.transpose(flow, other), bias) if fits else None


def _look_up(flow: Flow, indices: Value, table: Any, dtype: torch.dtype) -> Value | None:
    result = next((x for x in FLOATS if dtype == getattr(torch, x.name)), None)
    return (
        rows.look_up(flow, indices, table, result) if result and isinstance(table, Packed) else None
    )


def _embedding(flow: Flow, indices: Value, weight: Any, **_: Any) -> Value | None:
    fits = isinstance(weight, Value) and indices.dtype.bits >= 32
    return rows.look_up(flow, indices, weight, weight.dtype) if fits else None


def _routed(flow: Flow, x: Value, stack: Any, choices: Value) -> Value | None:
    matrices = matrices_of(stack) if isinstance(stack, PackedWeight) else None
    if not matrices or x.dtype not in FLOATS or len(set(map(len, matrices))) > 1:
        return None
    each: list[Any] = list(zip(*matrices, strict=True))
    if not all(isinstance(piece, Packed) for pieces in each for piece in pieces):
        return None
    parts = [products.routed(flow, x, pieces, choices) for pieces in each]
    return None if None in parts else flow.join(list(filter(None, parts)), -1, x.dtype)


def _attend(
    flow: Flow, q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: Any
) -> Value | None:
    if not (isinstance(q, Value) and q.dtype in FLOATS and isinstance(scale, int | float | None)):
        return None
    if not all(isinstance(x, Rows) or x.dtype == q.dtype for x in (k, v)):
        return None
    k, v = (x if isinstance(x, Rows) else Rows.plain(x) for x in (k, v))
    return attention.attention(flow, q, k, v, mask, is_causal, scale)


def _scaled_dot_product_attention(
    flow: Flow,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value | None:
    heads = (key.parts[0] if isinstance(key, Rows) else key).shape[-3:-2]
    is_grouped = not all(map(flow.assume.equal, heads, query.shape[-3:-2]))
    is_masked_well = not attn_mask or (not is_causal and attn_mask.dtype in (BOOL, query.dtype))
    if dropout_p or (is_grouped and not enable_gqa) or not is_masked_well:
        return None
    return _attend(flow, query, key, value, attn_mask, is_causal, scale)


_UNARY = "abs cos erf exp log reciprocal relu rsqrt sigmoid silu sin sqrt square tanh"
_LIGHT: dict[str, _Lower] = {
    **{name: _unary(getattr(u, name)) for name in _UNARY.split()},
    **dict.fromkeys(("to", "type", "type_as", "float", "half", "bfloat16"), _converted),
    **dict.fromkeys(("pow", "__pow__"), _power),
    **dict.fromkeys(("clamp", "clip"), _clamp),
    **dict.fromkeys(("cat", "concat"), _cat),
    **dict.fromkeys(("neg", "__neg__"), _unary(u.negative)),
    "add": _binary(u.add),
    "sub": _binary(u.subtract),
    "mul": _binary(u.multiply),
    "div": _binary(u.divide),
    "maximum": _binary(u.maximum),
    "minimum": _binary(u.minimum),
    "__rsub__": _reflected(u.subtract),
    "__rdiv__": _reflected(u.divide),
    "gelu": _gelu,
    "masked_fill": _masked_fill,
    "sum": _reduction(reductions.sum),
    "mean": _reduction(reductions.mean),
    "amax": _reduction(reductions.max),
    "softmax": _softmax(reductions.softmax),
    "log_softmax": _softmax(reductions.log_softmax),
    "stack": _stack,
}


def _rule(lower: _Lower, **kinds: bool) -> Rule:
    return Rule(lower, inspect.signature(lower), **kinds)


def _by_function(rules: dict[str, _Lower], **kinds: bool) -> dict[object, Rule]:
    """Each rule under torch's function, method and attribute of that name, in place or not."""
    table: dict[object, Rule] = {}
    for name, lower in rules.items():
        names = [name] if kinds else [name, f"{name}_"]
        found = (getattr(home, x, None) for home in (torch, Tensor, functional) for x in names)
        table |= dict.fromkeys(filter(None, found), _rule(lower, **kinds))
    return table


_heavy = partial(_rule, is_heavy=True)
RULES: dict[object, Rule] = {
    **_by_function(views.VIEWS, is_view=True),
    **_by_function(_LIGHT),
    **_by_function({"matmul": _matmul, "bmm": _bmm, "addmm": _addmm}, is_heavy=True),
    torch.where: _rule(_where),
    functional.dropout: _rule(_dropout),
    functional.layer_norm: _rule(_norm(centred=True)),
    functional.rms_norm: _rule(_norm(centred=False)),
    functional.linear: _heavy(_linear),
    functional.embedding: _heavy(_embedding),
    functional.scaled_dot_product_attention: _heavy(
        _scaled_dot_product_attention, is_attention=True
    ),
    ours.project: _heavy(_project),
    ours.look_up: _heavy(_look_up),
    ours.routed: _heavy(_routed),
    ours.attend: _heavy(_attend, is_attention=True),
}
