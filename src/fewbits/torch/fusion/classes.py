"""A fused model's class: its own, with a `forward` that goes by way of its recorded steps."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import nn

STEPS = "_fewbits_steps"  # the attribute that holds them
PICKLE_VERSION = 1


@cache
def fused_class(original: Any) -> Any:
    """It has the same name and module, which transformers looks up, and the same signature."""

    @wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or STEPS not in vars(self):
            return original.forward(self, *args, **kwargs)
        return vars(self)[STEPS].run(self, partial(original.forward, self), args, kwargs)

    def reduce(self: nn.Module, protocol: Any) -> Any:
        """A pickle, and so a copy, holds the plain model and how it was fused, but no record."""
        from fewbits.torch import _revived_fused

        make, given, state = original.__reduce_ex__(self, 2)[:3]
        if given == (type(self),):
            make, given = object.__new__, (original,)
        kv_cache = getattr(state.get(STEPS), "kv_cache", None)
        attributes = {key: x for key, x in state.items() if key != STEPS}
        return _revived_fused, (make, given, kv_cache, PICKLE_VERSION), attributes

    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    own = {"forward": forward, "__reduce_ex__": reduce, "_unfused": original}
    return type(original.__name__, (original,), own | names)


def is_fused(module: nn.Module) -> bool:
    return "_unfused" in vars(type(module))


@contextmanager
def unfused(module: Any) -> Iterator[None]:
    """Within the block the module has its own class, which may be changed for another."""
    if was_fused := is_fused(module):
        module.__class__ = module._unfused
    try:
        yield
    finally:
        if was_fused:
            module.__class__ = fused_class(module.__class__)
