"""A packed weight in a state dict: plain row-major tensors, under `NAME.codes` and the like.

`NAME` itself holds an empty tensor, the *guard*. A dense model that is given the state dict then
fails on its shape, even where missing and unexpected keys are ignored.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fewbits.arrays import transfers
from fewbits.arrays.adopting import checked_order
from fewbits.arrays.quantized import (
    Quantized,
    from_stored,
    global_factor,
    grids_in,
    moved,
    with_order,
)
from fewbits.checkpoints.conventions import pack_quantized
from fewbits.checkpoints.conventions.compressed_tensors import reciprocal
from fewbits.formats.dtypes import Integer
from fewbits.formats.elements import storage
from fewbits.formats.schemes import has_global_scale, stored_grids
from fewbits.ops.matmul.pack import Packed
from fewbits.torch.weight import PackedWeight, changed, pieces, portable, requantized, scheme_of

VERSION = 2  # which added the guard
SAME_SCHEMES = "Quantize the model with the same scheme and tied_scheme."
_FACTORS = ("global_scale", "global_divisor")


def _keys(name: str, weight: PackedWeight) -> list[str]:
    count = len(pieces(weight))
    return [name] if count == 1 else [f"{name}.{i}" for i in range(count)]


def entries(name: str, weight: PackedWeight) -> Iterator[tuple[str, Tensor]]:
    yield name, torch.empty(0, dtype=weight.dtype, device=weight.device)
    for key, piece in zip(_keys(name, weight), pieces(weight), strict=True):
        q = moved(portable(piece), "torch", "cpu") if weight.is_cpu else portable(piece)
        parts = {"codes": q.data, **{f"{role}s": grid for role, grid in grids_in(q).items()}}
        for part, x in (
            parts | {factor: getattr(q, factor) for factor in (*_FACTORS, "order")}
        ).items():
            if x is not None:
                yield f"{key}.{part}", torch.as_tensor(x)


def _from_words(
    like: PackedWeight, name: str, codes: Tensor, scales: Tensor, state: dict[str, Any]
) -> Quantized:
    """Integers, as compressed-tensors has them."""
    shape, zeros = (state.pop(f"{name}_{part}", None) for part in ("shape", "zero_point"))
    scheme = scheme_of(like)
    fits = pack_quantized.holds(scheme) and scheme.has_zero_point == (zeros is not None)
    if not fits or shape is None or shape.tolist() != list(like.shape):
        raise ValueError(f"its codes are integers of another scheme or shape. {SAME_SCHEMES}")
    fetch = partial(transfers.fetch, "load_state_dict")
    zero_points = None if zeros is None else fetch(zeros)
    return pack_quantized.from_parts(
        scheme, tuple(like.shape), fetch(codes), fetch(scales), zero_points
    )


def take_whole(like: PackedWeight, name: str, state: dict[str, Any]) -> PackedWeight | None:
    """Take a weight out of `state`, if it is there dense or as `save_pretrained` writes it.

    A dense weight is quantized. A guard is removed, and gives None.
    """
    whole = state.pop(name, state.pop(f"{name}_packed", None))
    if (scales := state.pop(f"{name}_scale", None)) is not None and whole is not None:
        if like._is_stack or like._is_flipped:
            raise ValueError("its codes are those of a linear layer.")
        if whole.dtype == torch.int32:
            return changed(like, [(_from_words(like, name, whole, scales, state),)])
        divisor = state.pop(f"{name}_global_scale", None)
        q = Quantized(whole, scales, scheme_of(like), tuple(like.shape), global_divisor=divisor)
        # A file holds only the rounded reciprocal of a global scale, so the exact one is kept.
        old = pieces(like)[0][:0].global_scale
        if divisor is not None and old is not None and reciprocal(old) == q.global_divisor:
            q = Quantized(q.data, q.scale, q.scheme, q.shape, global_scale=old)
        return changed(like, [(q,)])
    if whole is None or whole.shape == (0,):
        return None
    if whole.shape != like.shape:
        raise ValueError(f"it has the shape {tuple(whole.shape)}.")
    return requantized(like, whole)


def take_codes(like: PackedWeight, name: str, state: dict[str, Any]) -> PackedWeight:
    """Take a weight's entries out of `state`."""
    keys = iter(_keys(name, like))

    def read(old: Any) -> Quantized:
        key = next(keys)
        codes = state.pop(f"{key}.codes")
        grids = {role: state.pop(f"{key}.{role}s") for role in stored_grids(old.scheme)}
        element = old.scheme.element  # bytes would pass for the codes of any format
        own = getattr(torch, storage(element).name, torch.uint8)
        as_saved = torch.uint8 if isinstance(element, Integer) else own
        if element.bits == 8 and codes.dtype not in (own, as_saved):
            raise TypeError(f"its codes are {codes.dtype}, not {element}. {SAME_SCHEMES}")
        factors = {part: state.pop(f"{key}.{part}", None) for part in _FACTORS}
        is_unscaled = has_global_scale(old.scheme) and all(x is None for x in factors.values())
        if is_unscaled and global_factor(old[:0] if isinstance(old, Packed) else old) is not None:
            raise KeyError(f"{key}.global_scale")
        q = from_stored(codes, grids, old.scheme, old.shape, **factors)
        return with_order(q, checked_order(state.pop(f"{key}.order", None), old.shape))

    return changed(like, [tuple(map(read, matrix)) for matrix in like._matrices])
