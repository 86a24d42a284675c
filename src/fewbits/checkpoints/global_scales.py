"""One global scale for several weights, as vLLM needs for the layers that it concatenates."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from fewbits.arrays.buffers import Array
from fewbits.formats.schemes import Scheme
from fewbits.ops.convert.quantize import quantize
from fewbits.ops.functions import ufuncs
from fewbits.ops.functions.fuse import fuse


@fuse
def _finite_absmax(x: Any) -> Any:
    return ufuncs.where(ufuncs.isfinite(x), abs(x), 0).max() if all(x.shape) else 0.0


def shared(weights: Iterable[Array], scheme: Scheme) -> float:
    """The global scale that `quantize` would give these weights if they were one."""
    absmax = max(float(_finite_absmax(weight)) for weight in weights)
    return float(quantize(np.array([absmax]), scheme).global_scale or 1)
