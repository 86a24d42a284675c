"""Joining an operation to torch's autograd, or to a tape on which a compiler collects it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from fewbits.arrays.buffers import Array
from fewbits.arrays.libraries import imported, library_of
from fewbits.plan import dispatch

Backward: TypeAlias = Callable[..., Sequence[Array | None]]


@dataclass
class Tape:
    """Stands in for autograd during one call, on the arrays of any library."""

    wanted: Sequence[Array]
    inputs: Sequence[Any] = ()  # these three are filled in by the call
    kept: Sequence[Any] = ()
    backward: Backward | None = None


_tape = ContextVar[Tape | None]("fewbits tape", default=None)


@contextmanager
def taping(tape: Tape | None) -> Iterator[None]:
    token = _tape.set(tape)
    try:
        yield
    finally:
        _tape.reset(token)


def wanted(*inputs: Array) -> bool:
    if tape := _tape.get():
        return any(x is y for x in inputs for y in tape.wanted)
    torch = imported("torch")
    if torch is None or not torch.is_grad_enabled():
        return False
    for x in inputs:  # noqa: SIM110  (a generator would add a tenth to a small call)
        if isinstance(x, torch.Tensor) and x.requires_grad:
            return True
    return False


def can_keep(x: Array) -> bool:
    """Whether a plain array may take part in a product's or attention's backward pass."""
    return bool(_tape.get()) or library_of(x) == "torch"


def require_first_order() -> None:
    """In a backward pass of torch's."""
    if sys.modules["torch"].is_grad_enabled():
        raise ValueError("fewbits computes no second derivative. Leave out create_graph.")


def _snapshot(x: Any) -> Any:
    """torch notices a write to a tensor that it has saved, but not one to a NumPy array."""
    return x.copy() if isinstance(x, np.ndarray) else x


@cache
def _function() -> Any:
    torch: Any = imported("torch")

    class Fewbits(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, forward: Any, backward: Any, *inputs: Any) -> Any:
            result, kept = forward(*inputs)
            context.differentiate, context.is_tuple = backward, isinstance(result, tuple)
            context.shapes = [getattr(x, "shape", None) for x in inputs]
            context.others = [None if isinstance(x, torch.Tensor) else _snapshot(x) for x in kept]
            context.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in kept))
            context.set_materialize_grads(not context.is_tuple)
            return result

        @staticmethod
        def backward(context: Any, *upstreams: Any) -> Any:
            require_first_order()
            pairs = zip(context.saved_tensors, context.others, strict=True)
            kept, needed = [y if x is None else x for x, y in pairs], context.needs_input_grad[2:]
            with dispatch.same_back_end():
                found = context.differentiate(
                    needed, upstreams if context.is_tuple else upstreams[0], *kept
                )
            each = zip(found, context.shapes, strict=True)
            return None, None, *(g if g is None else g.sum_to_size(shape) for g, shape in each)

    return Fewbits


def differentiable(
    forward: Callable[..., tuple[Any, Sequence[Any]]], backward: Backward, *inputs: Any
) -> Any:
    """Run `forward(*inputs)`, which returns a result or a tuple of them, and what to keep.

    `backward(needed, upstream, *kept)` returns a gradient for each input that is `needed`. That may
    still have the axes that the input was broadcast along. For a tuple of results `upstream` is a
    tuple too, with None for those that went unused.
    """
    if not (tape := _tape.get()):
        return _function().apply(forward, backward, *inputs)
    with taping(None):
        result, tape.kept = forward(*inputs)
    tape.inputs, tape.backward = inputs, backward
    return result


def straight_through(function: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)`, with the gradient of the identity."""
    return differentiable(lambda x: (function(x), ()), lambda _, upstream: [upstream], x)
