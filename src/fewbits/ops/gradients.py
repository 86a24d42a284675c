"""Joining an operation to torch's autograd. torch is loaded by then, since it made the tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from fewbits import arrays
from fewbits.arrays import Array


def wanted(*inputs: Array) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.is_grad_enabled()) and any(
        arrays.library_of(x) == "torch" and x.requires_grad for x in inputs
    )


@cache
def _function() -> Any:
    torch: Any = sys.modules["torch"]

    class Fewbits(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, forward: Any, backward: Any, *tensors: Any) -> Any:
            result, statistics = forward(*tensors)
            context.differentiate = backward
            context.save_for_backward(*tensors, result, statistics)
            return result

        @staticmethod
        def backward(context: Any, upstream: Any) -> Any:
            if torch.is_grad_enabled():
                raise ValueError("fewbits computes no second derivative. Leave out create_graph.")
            *tensors, result, statistics = context.saved_tensors
            found = context.differentiate(
                *tensors, result=result, statistics=statistics, upstream=upstream
            )
            return (
                None,
                None,
                *(g.sum_to_size(x.shape) for g, x in zip(found, tensors, strict=False)),
                None,
            )

    return Fewbits


def differentiable(
    operation: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    inputs: Sequence[Array],
    constant: Array | None,
) -> Array:
    """`forward(*inputs, constant)` gives a result and statistics, which `backward` gets by name.

    `backward` gives each input's gradient, which may still have the axes it was broadcast along.
    """
    if any(arrays.library_of(x) != "torch" for x in (*inputs, constant) if x is not None):
        raise TypeError(
            f"{operation}: a gradient is wanted, so every array must be a plain torch tensor. "
            "Dequantize or convert the others, or call it under torch.no_grad()."
        )
    if wanted(constant):
        raise ValueError(
            f"{operation}: the mask requires a gradient, which is not computed. Pass mask.detach()."
        )
    return _function().apply(forward, backward, *inputs, constant)
