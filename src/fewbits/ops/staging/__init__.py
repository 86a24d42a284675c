"""Calling the public functions under `torch.compile`, and under JAX's transformations.

Neither compiler looks inside a call. Each is given one opaque operation, with three things that
`calls` works out for any function alike: its results' shapes, its results, and its gradients. So
the kernels and the bits are those of an eager call.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from fewbits.arrays.quantized import Quantized

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Entry:
    """A public function.

    Attributes:
        has_own_lengths: whether a result may have a length that no argument has, so that a compiled
            graph serves only one shape.
        keeps_results: whether its backward pass needs what the forward pass computed.
    """

    function: Callable[..., Any]
    has_own_lengths: bool
    keeps_results: bool


def _has_tracer(tracer: type, arguments: Any) -> bool:
    for x in arguments:  # noqa: SIM110  (a generator would add a tenth to a small call)
        if isinstance(x.data if type(x) is Quantized else x, tracer):
            return True
    return False


def stageable(
    function: _Function, has_own_lengths: bool = False, keeps_results: bool = False
) -> _Function:
    if sys.modules.get("torch") and sys.modules["torch"].compiler.is_dynamo_compiling():
        from fewbits.ops.staging import in_torch

        in_torch.break_at_fuse()
    entry = Entry(function, has_own_lengths, keeps_results)

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        if sys.modules.get("torch") and sys.modules["torch"].compiler.is_dynamo_compiling():
            from fewbits.ops.staging import in_torch

            return in_torch.call(entry, args, kwargs)
        jax = sys.modules.get("jax")
        if jax and _has_tracer(jax.core.Tracer, (*args, *kwargs.values())):
            from fewbits.ops.staging import in_jax

            return in_jax.call(entry, args, kwargs)
        return function(*args, **kwargs)

    return public  # type: ignore[return-value]
