"""Joining an operation to torch's autograd. torch is loaded by then, since it made the tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from fewbits.arrays.buffers import Array
from fewbits.arrays.libraries import imported


def wanted(*inputs: Array) -> bool:
    torch = imported("torch")
    if torch is None or not torch.is_grad_enabled():
        return False
    for x in inputs:  # noqa: SIM110  (a generator would add a tenth to a small call)
        if isinstance(x, torch.Tensor) and x.requires_grad:
            return True
    return False


@cache
def _function() -> Any:
    torch: Any = imported("torch")

    class Fewbits(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, forward: Any, backward: Any, *inputs: Any) -> Any:
            result, kept = forward(*inputs)
            context.differentiate = backward
            context.shapes = [getattr(x, "shape", None) for x in inputs]
            context.others = [None if isinstance(x, torch.Tensor) else x for x in kept]
            context.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in kept))
            return result

        @staticmethod
        def backward(context: Any, upstream: Any) -> Any:
            if torch.is_grad_enabled():
                raise ValueError("fewbits computes no second derivative. Leave out create_graph.")
            pairs = zip(context.saved_tensors, context.others, strict=True)
            kept, needed = [y if x is None else x for x, y in pairs], context.needs_input_grad[2:]
            found = context.differentiate(needed, upstream, *kept)
            each = zip(found, context.shapes, needed, strict=True)
            return None, None, *(g.sum_to_size(shape) if need else None for g, shape, need in each)

    return Fewbits


def differentiable(
    forward: Callable[..., tuple[Array, Sequence[Any]]],
    backward: Callable[..., Sequence[Array | None]],
    *inputs: Any,
) -> Array:
    """Run `forward(*inputs)` as a `torch.autograd.Function`. It returns a result, and what to keep.

    `backward(needed, upstream, *kept)` returns a gradient for each input that is `needed`. That may
    still have the axes that the input was broadcast along: they are summed here.
    """
    return _function().apply(forward, backward, *inputs)


def straight_through(function: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)`, with the gradient of the identity."""
    return differentiable(lambda x: (function(x), ()), lambda _, upstream: [upstream], x)
