"""Describing hundreds of torch tensors at once, when they are like some that were seen before.

Asking a tensor for its layout takes longer than stepping a small one. torch's compiler has a check
that compares the type, device, flags, shape and strides of a whole list in one call.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from fewbits.arrays import ALIGNMENT, Array, Buffer, Spec

_buffer = partial(tuple.__new__, Buffer)


class _Seen(NamedTuple):
    guard: Any
    specs: list[Spec]
    itemsizes: list[int]
    sizes: list[int]
    on_gpu: bool
    addresses: list[int]
    buffers: list[Buffer]  # with no owners, which only a GPU needs, and which must be free to go


@cache
def _guard_type() -> Any:
    """It is private to torch, so it may go."""
    guards = getattr(getattr(sys.modules["torch"]._C, "_dynamo", None), "guards", None)
    return getattr(guards, "TensorGuards", None)


@lru_cache(maxsize=256)
def _slot(*likeness: object) -> list[_Seen]:
    return []


def _again(torch: Any, slot: list[_Seen], tensors: Sequence[Array]) -> list[Buffer] | None:
    if not (seen := slot[0]).guard.check(*tensors):
        return None
    kind = torch.Tensor
    addresses = list(map(kind.data_ptr, tensors))
    if addresses == seen.addresses:
        return seen.buffers
    stored = map(torch.UntypedStorage.nbytes, map(kind.untyped_storage, tensors))
    skipped = map(operator.mul, map(kind.storage_offset, tensors), seen.itemsizes)
    if any(map(operator.lt, map(operator.sub, stored, skipped), seen.sizes)):
        return None
    if seen.on_gpu and any(address % ALIGNMENT for address in addresses):
        return None
    owners = tensors if seen.on_gpu else [None] * len(tensors)
    found = list(map(_buffer, zip(seen.specs, addresses, owners, strict=True)))
    if not seen.on_gpu:
        slot[0] = seen._replace(addresses=addresses, buffers=found)
    return found


def buffers(role: str, describe: Callable[[Array], Buffer], given: Sequence[Array]) -> list[Buffer]:
    """`describe` of each array. The caller keeps them alive, and does not change the list."""
    torch: Any = sys.modules.get("torch")
    if (
        len(given) < 4
        or not (torch and {*map(type, given)} <= {torch.Tensor, torch.nn.Parameter})
        or torch.is_grad_enabled()
        or torch.autograd.forward_ad._current_level >= 0
        or not _guard_type()
    ):
        return list(map(describe, given))
    slot = _slot(len(given), role, describe(given[0]).spec, describe(given[-1]).spec)
    if slot and (found := _again(torch, slot, given)):
        return found
    found = list(map(describe, given))
    specs = [buffer.spec for buffer in found]
    if all(b.owner is x and b.spec.aligned for b, x in zip(found, given, strict=True)):
        guard = _guard_type()(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        itemsizes, sizes = [x.dtype.itemsize for x in specs], [x.span[1] for x in specs]
        slot[:] = [_Seen(guard, specs, itemsizes, sizes, any(x.on_gpu for x in specs), [], [])]
    return found
