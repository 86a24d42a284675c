"""An optimizer's state in a byte for each value: which parameters get it, and converting to it.

A parameter is taken as a matrix, with its first axis as the rows. `plan/calls.py` has the format.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fewbits.arrays.libraries import imported
from fewbits.backends.reference.step import from_bytes, to_bytes
from fewbits.plan.calls import STATE_BLOCK, Role

NAME, SUFFIX = "int8", "_scale"


def sharded_type() -> Any:
    return getattr(imported("torch.distributed.tensor"), "DTensor", None)


def suits(param: Tensor) -> bool:
    """Whether a parameter has long rows, each on one machine. The others are small or rare."""
    is_cut = any(getattr(x, "dim", 0) for x in getattr(param, "placements", ()))
    has_rows = param.ndim == 2 or (param.ndim > 2 and param.is_contiguous())
    return has_rows and not is_cut and param.itemsize <= 4 and math.prod(param.shape[1:]) >= 16


def scale_shape(param: Tensor) -> tuple[int, int]:
    return len(param), -(-math.prod(param.shape[1:]) // STATE_BLOCK)


def zeros(param: Any, name: str) -> Any:
    if not name.endswith(SUFFIX):
        return torch.zeros_like(param, dtype=torch.int8)
    if not hasattr(param, "placements"):
        return param.new_zeros(scale_shape(param), dtype=torch.int16)
    place = {"device_mesh": param.device_mesh, "placements": param.placements}
    sharded = imported("torch.distributed.tensor")
    return sharded.zeros(scale_shape(param), dtype=torch.int16, **place)


def _local(x: Any) -> Tensor:
    own: Tensor = x.to_local() if hasattr(x, "placements") else x
    return own


def _role(name: str) -> Role:
    return "variance" if name.endswith("_sq") else "momentum"


@torch.no_grad()
def widened(name: str, codes: Tensor, scale: Tensor) -> Tensor:
    values = torch.zeros_like(codes, dtype=torch.bfloat16)
    found = from_bytes(_role(name), *(_local(x).flatten(1).cpu().numpy() for x in (codes, scale)))
    _local(values).copy_(torch.from_numpy(found).view(_local(codes).shape))
    return values


@torch.no_grad()
def narrowed(name: str, values: Tensor, param: Tensor) -> dict[str, Tensor]:
    """The entries that stand for these values, to nearest."""
    entries = {key: zeros(param, key) for key in (name, name + SUFFIX)}
    found = to_bytes(_role(name), _local(values).flatten(1).float().cpu().numpy(), 0.5)
    for entry, array in zip(entries.values(), found, strict=True):
        _local(entry).copy_(torch.from_numpy(array).view(_local(entry).shape))
    return entries
