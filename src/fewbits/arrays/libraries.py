"""Finding torch, JAX and CuPy without importing them.

A library that has not been imported cannot have made an array, so we never need to load one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

Library: TypeAlias = Literal["numpy", "torch", "cupy", "jax"]

# A module by its name, or None if nobody has imported it.
imported: Callable[[str], Any] = sys.modules.get


def library_of(x: object) -> Library:
    """Anything that no other library has made counts as NumPy's."""
    if (torch := imported("torch")) and isinstance(x, torch.Tensor):
        return "torch"
    if (jax := imported("jax")) and isinstance(x, jax.Array):
        return "jax"
    if (cupy := imported("cupy")) and isinstance(x, cupy.ndarray):
        return "cupy"
    return "numpy"
