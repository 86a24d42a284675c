"""A call as a custom operator of torch. Dynamo traces `call`, and imports this module to do so.

A graph holds only tensors and plain constants, so it names the rest of the call by a number. That
is random, so that a graph from another process can find no other call under it.
"""

from __future__ import annotations

import importlib
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from fewbits.arrays.libraries import imported
from fewbits.arrays.quantized import Quantized, taken_apart
from fewbits.ops.convert.interop import to_torch
from fewbits.ops.matmul.pack import Packed
from fewbits.ops.staging import Entry
from fewbits.ops.staging.calls import Call, Form, lacks_seed
from fewbits.plan import dispatch

torch = imported("torch")
_shapes = importlib.import_module("torch.fx.experimental.symbolic_shapes")
_calls: dict[int, Call] = {}
_result_forms = SimpleNamespace()  # by number. Dynamo would not see what a dict gains as it traces.

# A call of either breaks the graph. Under `fullgraph=True` the reason is the error.
break_at_fuse = torch.compiler.disable(
    lambda: None, reason="Call fewbits.fuse outside the compiled code."
)
_break_at_closure = torch.compiler.disable(
    lambda: None,
    reason="fewbits: this activation is a closure that is made in the compiled code. "
    "Make it a method, or define it outside.",
)

# An older Dynamo cannot take a format or a scheme as a constant.
_IS_SUPPORTED = torch.__version__ >= "2.13"
_outside_the_graph = torch.compiler.disable(
    lambda function, args, kwargs: function(*args, **kwargs),
    reason=f"fewbits: a compiled graph can hold this call from torch 2.13 on, and this is torch "
    f"{torch.__version__}. Upgrade it, or compile without fullgraph=True.",
)


def _as_tensor(x: Any) -> Any:
    return torch.tensor(x, dtype=torch.float32) if isinstance(x, float) else to_torch(x)


def _results(number: int, leaves: Sequence[Any]) -> list[Any]:
    found, form = _calls[number].results([x.detach() for x in leaves], _as_tensor)
    setattr(_result_forms, f"of{number}", form)
    return found


def _gradients(
    number: int, leaves: Sequence[Any], needed: Sequence[bool], upstreams: Sequence[Any]
) -> list[Any]:
    given = [x if x is None else x.detach() for x in upstreams]
    found = _calls[number].gradients([x.detach() for x in leaves], needed, given)
    shared = {x.untyped_storage().data_ptr() for x in upstreams if x is not None}
    return [
        x.clone(memory_format=torch.contiguous_format)
        if x.untyped_storage().data_ptr() in shared
        else x.contiguous()
        for x in found
    ]


def _hint(length: Any) -> int:
    """A length's value in the call that is being compiled, with no promise that it stays so."""
    return length if isinstance(length, int) else int(_shapes.optimization_hint(length))


def _rehearsed(function: Callable[..., list[Any]], *groups: Sequence[Any]) -> list[Any]:
    """`function` of real tensors like these fake ones. In another thread, nothing fakes them."""
    outlines = [
        [x if x is None else (list(map(_hint, x.shape)), x.dtype, x.device) for x in group]
        for group in groups
    ]

    def real(shape: list[int], dtype: Any, device: Any) -> Any:
        return torch.ones((), dtype=dtype, device=device).expand(shape)

    def rehearse() -> list[Any]:
        with dispatch.rehearsing():
            return function(*([x and real(*x) for x in group] for group in outlines))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(rehearse).result()


def _fake_results(number: int, leaves: Sequence[Any], _: Any) -> list[Any]:
    """Each length of a result is that of an argument, or else the graph is held to these shapes."""
    found = _rehearsed(lambda given: _results(number, given), leaves)
    lengths, by_value = [n for x in leaves for n in x.shape], dict[int, Any]()
    wanted, staged = {n for x in found for n in x.shape} - {1}, _calls[number]
    lengths += [n for x in staged.forms if isinstance(x.value, Packed) for n in x.value.shape]
    if staged.entry.has_own_lengths or not wanted <= set(map(_hint, lengths)):
        lengths = list(map(int, lengths))
    for n in lengths:
        if by_value.setdefault(_hint(n), n) != n:  # comparing them guards on their being equal
            raise AssertionError(n)
    shapes = ([by_value.get(n, n) for n in x.shape] for x in found)
    return [
        torch.empty(shape, dtype=x.dtype, device=x.device)
        for x, shape in zip(found, shapes, strict=True)
    ]


def _fake_gradients(
    number: int, leaves: Sequence[Any], needed: Sequence[bool], upstreams: Sequence[Any]
) -> list[Any]:
    _rehearsed(lambda given, flowing: _gradients(number, given, needed, flowing), leaves, upstreams)
    return [x.new_empty(x.shape) for x, need in zip(leaves, needed, strict=True) if need]


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.number, ctx.needed = inputs[0], [x.requires_grad for x in inputs[1]]
    ctx.save_for_backward(*inputs[1])


def _backward(context: Any, upstreams: Sequence[Any]) -> Any:
    flowing = [x if x is not None and x.is_floating_point() else None for x in upstreams]
    leaves, needed = list(context.saved_tensors), context.needed
    found = iter(torch.ops.fewbits.gradients(context.number, leaves, needed, flowing))
    return None, [next(found) if need else None for need in needed], None


# The last tensor is there since an operator needs one, and a call may have none.
_call = torch.library.custom_op(
    "fewbits::call",
    lambda number, leaves, _: _results(number, leaves),
    mutates_args=(),
    schema="(int number, Tensor[] leaves, Tensor anchor) -> Tensor[]",
)
_call.register_fake(_fake_results)
_call.register_autograd(_backward, setup_context=_keep)
torch.library.custom_op(
    "fewbits::gradients",
    _gradients,
    mutates_args=(),
    schema="(int number, Tensor[] leaves, bool[] needed, Tensor?[] upstreams) -> Tensor[]",
).register_fake(_fake_gradients)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _numbered(
    entry: Entry, is_trained: bool, names: Any, kinds: Any, outlines: Any, *values: Any
) -> int:
    _calls[number := secrets.randbits(62)] = Call(
        entry, names, tuple(map(Form, kinds, values, outlines)), is_trained
    )
    return number


def _number(x: float) -> Any:
    """As a product, since Dynamo then compiles once for every value."""
    return torch.ones((), dtype=torch.float64) * x


def _fixed(x: Any) -> Any:
    """A constant, with any symbolic number in it held to its value."""
    if isinstance(x, tuple | list):
        return [*map(_fixed, x)] if isinstance(x, list) else tuple(map(_fixed, x))
    return _shapes.guard_scalar(x) if isinstance(x, int | float) else x


def _captured(function: Any) -> list[Any]:
    """Dynamo tells functions apart only by their code, unless it sees what else they hold."""
    try:
        held = [cell.cell_contents for cell in function.__closure__ or ()]
    except AttributeError:  # it is defined in the compiled code, and Dynamo has seen it all
        if function.__code__.co_freevars:  # but would crash on most cells, where it can break
            _break_at_closure()
        return []
    held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [_fixed(x) if isinstance(x, int | float | str | tuple | None) else id(x) for x in held]


def _form_of(name: str | None, x: Any, entry: Entry) -> tuple[list[Any], str, Any, Any]:
    if isinstance(x, Quantized) and isinstance(x.data, torch.Tensor):
        parts, outline = taken_apart(x)
        leaves = [_number(part) if isinstance(part, float) else part for part in parts]
        return leaves, "quantized", x.scheme, _fixed(outline)
    if isinstance(x, torch.Tensor | np.ndarray):
        return [torch.as_tensor(x)], "array", None, None
    if isinstance(x, float) and not entry.has_own_lengths:
        return [_number(x)], "number", None, None
    if name == "seed" and type(x) is int and 0 <= x < 2**63:  # which may change at every step
        return [torch.ones((), dtype=torch.int64) * x], "number", None, None
    if isinstance(x, MethodType):  # which Dynamo would hand over without its object
        return [], "method", x.__self__, x.__func__
    return [], "constant", _fixed(x), _captured(x) if isinstance(x, FunctionType) else None


def call(entry: Entry, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not _IS_SUPPORTED:
        return _outside_the_graph(entry.function, args, kwargs)
    if (out := kwargs.get("out")) is not None:
        own = "out_dtype" if entry.function.__name__ in ("matmul", "linear") else "dtype"
        is_typed = kwargs.get(own) is not None or entry.function.__name__ == "cast"
        rest = {name: x for name, x in kwargs.items() if name != "out"}
        result = call(entry, args, rest if is_typed else {**rest, own: out.dtype})
        if result.shape != out.shape or result.dtype != out.dtype:
            raise ValueError(
                f"{entry.function.__name__}: out is {out.dtype} of shape {tuple(out.shape)}, but "
                f"the result is {result.dtype} of shape {tuple(result.shape)}."
            )
        return out.copy_(result)
    names, given = [*(None for _ in args), *kwargs], [*args, *kwargs.values()]
    if "like" in kwargs and isinstance(kwargs["like"], torch.Tensor):
        given[names.index("like")] = kwargs["like"].detach()
    forms = [_form_of(name, x, entry) for name, x in zip(names, given, strict=True)]
    if lacks_seed(kwargs):
        # Drawn as an eager call draws it, and in the graph, so that a recomputation sees the same.
        names.append("seed")
        forms.append(
            (
                [torch.ops.aten.random.default(torch.empty((), dtype=torch.int64))],
                "number",
                None,
                None,
            )
        )
    leaves, kinds, values, outlines = zip(*forms, strict=True)
    flat = [x for some in leaves for x in some]
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in flat)
    number = _numbered(entry, is_trained, tuple(names), kinds, outlines, *values)
    found = torch.ops.fewbits.call(number, flat, torch.empty(0))
    return getattr(_result_forms, f"of{number}").made_of(iter(found))
